"""Take a prefix out of one worker's prefix cache, and put it into another's."""

from collections.abc import Mapping
from dataclasses import dataclass

from epd.engine.cache.groups import Keys
from epd.engine.cache.manager import CacheManager, HeldState
from epd.engine.request import Sequence
from epd.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class IncomingPrefix:
    """A prefix whose first blocks were cached, and whose other blocks a pull is to fill."""

    new_tokens: int  # by how much it is longer than the prefix that was cached
    targets: HeldState  # for the pull to fill and release
    _whole: HeldState
    _keys: Mapping[str, Keys]  # of each group's targets

    def end(self, is_filled: bool) -> None:
        """Call this once. If the targets were filled, prompts find them from now on."""
        for name, keys in self._keys.items() if is_filled else ():
            for block, key in zip(self.targets.blocks[name], keys, strict=True):
                self.targets.pools[name].publish(block, key)
        self._whole.release()


def hold_prefix(cache: CacheManager, sequence: Sequence) -> tuple[int, HeldState]:
    """The longest cached prefix of a sequence that has no blocks: its tokens, and its state."""
    blocks, hits = cache.find_prefix(sequence)
    for name, own in hits.items():
        cache.pools[name].hold(own)
    return blocks * BLOCK_SIZE, HeldState(hits, cache.pools)


def expect_prefix(cache: CacheManager, sequence: Sequence, tokens: int) -> IncomingPrefix | None:
    """Take blocks for the sequence's first `tokens`. None if they are cached, or do not fit."""
    blocks, (cached, _) = tokens // BLOCK_SIZE, cache.find_prefix(sequence)
    keys = sequence.keys.of(sequence.tokens, blocks)
    hits, missing = {}, {}
    for name, pool in cache.pools.items():
        wanted = cache.layouts[name].prefix_keys(keys, 0, blocks)
        hits[name] = pool.match(wanted)
        missing[name] = wanted[len(hits[name]) :]
        if len(missing[name]) + pool.unheld(hits[name]) > pool.available:
            return None
    if cached >= blocks or not any(missing.values()):
        return None
    targets, whole = {}, {}
    for name, pool in cache.pools.items():
        pool.hold(hits[name])  # or the allocation might evict them
        targets[name] = pool.allocate(len(missing[name]))
        pool.hold(targets[name])  # a pull that has timed out may go on writing after `end`
        whole[name] = hits[name] + targets[name]
    states = HeldState(targets, cache.pools), HeldState(whole, cache.pools)
    return IncomingPrefix(tokens - cached * BLOCK_SIZE, *states, missing)
