"""One manager for all of a model's caches: allocation, prefix hits, forks, rollback and transfer.

What differs between paged KV, windowed KV and recurrent state is in `groups.py`.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from epd.engine.block_table import BlockTable
from epd.engine.cache.blocks import BlockPool
from epd.engine.cache.groups import GroupLayout, layout_of
from epd.engine.request import Sequence
from epd.layers.caches import CacheGroup
from epd.protocol.prompt import BLOCK_SIZE

_NO_LIMIT = 1 << 40


class BlockCopy(NamedTuple):
    group: str
    source: int
    target: int


@dataclass(eq=False, slots=True)
class StepBlocks:
    """The blocks that one step reads and writes for one sequence. They stay held until it ends."""

    tables: dict[str, list[int]]
    copies: list[BlockCopy]  # to be made before the forward pass
    # Blocks that the sequence gave up while the step was in flight, for example by an abort.
    to_release: list[tuple[BlockPool, list[int]]] = field(default_factory=list)
    rewound_to: int | None = None  # the token before which its recurrent state was put back


@dataclass(frozen=True, slots=True)
class HeldState:
    """Blocks that a transfer reads or fills. They stay held until `release`, whatever happens."""

    blocks: Mapping[str, list[int]]  # by group: the prompt's blocks, or only the last ones
    pools: Mapping[str, BlockPool]

    def release(self) -> None:
        for name, blocks in self.blocks.items():
            self.pools[name].release(blocks)


class CacheManager:
    def __init__(self, groups: Iterable[CacheGroup], sizes: Mapping[str, int]) -> None:
        self.layouts: dict[str, GroupLayout] = {group.name: layout_of(group) for group in groups}
        self.pools = {name: BlockPool(sizes[name]) for name in self.layouts}
        self._overwritten = [name for name, each in self.layouts.items() if each.is_overwritten]
        self._latest_step: dict[Sequence, StepBlocks] = {}  # only steps that are in flight

    @property
    def held(self) -> int:
        return sum(pool.held for pool in self.pools.values())

    @property
    def usage(self) -> float:
        """The held share of the fullest pool."""
        return max(pool.held / pool.size for pool in self.pools.values())

    @property
    def takes_snapshots(self) -> bool:
        """Whether a prefix can be reused only where a chunk ended on a block's border."""
        return bool(self._overwritten)

    def is_crowded(self, chunk: int) -> bool:
        """Whether over half of a pool is held, or no further window or state would fit."""
        return self.usage > 0.5 or any(
            self.pools[name].available < layout.peak(_NO_LIMIT, chunk)
            for name, layout in self.layouts.items()
            if not layout.keeps_every_token
        )

    def capacity(self, chunk: int) -> int:
        """The tokens of the longest sequence that fits when it has the pools to itself."""

        def longest(layout: GroupLayout, size: int) -> int:
            too_long = bisect_right(range(_NO_LIMIT), size, key=lambda n: layout.peak(n, chunk))
            return max(too_long - 1, 0)

        return min(longest(self.layouts[name], pool.size) for name, pool in self.pools.items())

    def admit(
        self, sequence: Sequence, chunk: int, others: int, pinned: Collection[Sequence] = ()
    ) -> bool:
        """Give a new sequence its cached prefix and its first blocks, or else nothing.

        `others` counts the running sequences. A block stays free for each of them, or the new
        sequence would be preempted at once. It also waits until it and all of `pinned` can finish
        together, since none of those can make room for another.
        """
        blocks, hits = self.find_prefix(sequence)
        tables = {name: BlockTable() for name in self.layouts}
        fresh = {}
        for name, layout in self.layouts.items():
            table, pool = tables[name], self.pools[name]
            if name in hits:
                layout.attach(table, hits[name], blocks)
            elif sequence.request.remote_prefill:  # the blocks before a window never come
                table.first = layout.entries(len(sequence.tokens)).start
                table.blocks = [0] * table.first
            fresh[name] = self._first_blocks(sequence, layout, table, blocks * BLOCK_SIZE, chunk)
            headroom = 0 if layout.is_overwritten else others
            needed = fresh[name] + headroom
            if pinned:
                owed = sum(self._owed(s, name, s.tables[name], chunk) for s in pinned)
                needed = max(needed, owed + self._owed(sequence, name, table, chunk))
            if needed + pool.unheld(table.held) > pool.available:
                return False
        for name, table in tables.items():
            self.pools[name].hold(table.held)
            table.blocks += self.pools[name].allocate(fresh[name])
        sequence.tables = tables
        sequence.computed = sequence.cached = blocks * BLOCK_SIZE
        return True

    def skip_cached(self, sequence: Sequence) -> None:
        """Look for a prefix again: another prompt may have computed it since admission."""
        blocks, hits = self.find_prefix(sequence)
        for name, own in hits.items():
            self.pools[name].hold(own)
            replaced = self.layouts[name].attach(sequence.tables[name], own, blocks)
            self._release(sequence, name, replaced)
        if hits:
            sequence.cached += blocks * BLOCK_SIZE - sequence.computed
            sequence.computed = blocks * BLOCK_SIZE

    def lacking(self, sequence: Sequence, tokens: int) -> dict[str, int]:
        """The blocks that the sequence needs beyond those it has, to compute up to `tokens`."""
        return {
            name: count
            for name, table in sequence.tables.items()
            if (count := self.layouts[name].entry_written(tokens - 1) + 1 - len(table.blocks)) > 0
        }

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Allocate all that is `lacking`, or else nothing."""
        lacking = self.lacking(sequence, tokens)
        if any(count > self.pools[name].available for name, count in lacking.items()):
            return False
        for name, count in lacking.items():
            sequence.tables[name].blocks += self.pools[name].allocate(count)
        return True

    def keep_state(self, sequence: Sequence) -> bool:
        """Have the next step write its recurrent state to a new block, if there is one to spare.

        The old block then allows a rollback, or becomes a snapshot.
        """
        tables = {name: sequence.tables[name] for name in self._overwritten}
        in_place = {name: table for name, table in tables.items() if table.copy_from is None}
        if not all(self.pools[name].available for name in in_place):
            return False
        for name, table in in_place.items():
            [table.copy_from], table.blocks = table.blocks, self.pools[name].allocate(1)
        return True

    def begin_step(self, sequence: Sequence, end: int) -> StepBlocks:
        """For a step that computes the tokens from `sequence.computed` up to `end`."""
        start, step = sequence.computed, StepBlocks({}, [])
        if self._is_snapshot_border(sequence, start):
            self.keep_state(sequence)
        for name, table in sequence.tables.items():
            written = self.layouts[name].entry_written
            step.tables[name] = table.blocks[: written(end - 1) + 1]
            if table.copy_from is not None:
                step.copies.append(BlockCopy(name, table.copy_from, table.blocks[written(start)]))
                table.copy_from = None
        self._latest_step[sequence] = step
        return step

    def end_step(self, sequence: Sequence, step: StepBlocks, start: int, end: int) -> None:
        """The step began at token `start`, and its work up to token `end` is kept."""
        if self._latest_step.get(sequence) is step:
            del self._latest_step[sequence]
        for pool, blocks in step.to_release:
            pool.release(blocks)
        for name, source, _ in step.copies:
            if sequence.tables and end == start:  # rolled back, so the next step copies again
                sequence.tables[name].copy_from = source
                continue
            if (
                sequence.tables
                and name in self._overwritten
                and self._is_snapshot_border(sequence, start)
            ):
                blocks_before = start // BLOCK_SIZE
                key = sequence.keys.of(sequence.tokens, blocks_before)[blocks_before - 1]
                self.pools[name].publish(source, key)
            self.pools[name].release([source])
        if sequence.tables:
            self.commit(sequence, start, end)

    def earliest_rollback(self, step: StepBlocks, start: int, wanted: int) -> int | None:
        """The nearest token at or before `wanted` to which a step can be undone, if any."""
        if not self._overwritten or wanted == step.rewound_to:
            return wanted
        kept = {copy.group for copy in step.copies}
        return start if start == 0 or kept.issuperset(self._overwritten) else None

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """The tokens from `start` up to `end` are computed: cache their blocks, slide windows."""
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        for name, table in sequence.tables.items():
            layout, pool = self.layouts[name], self.pools[name]
            if first < last and not layout.is_overwritten:
                keys = sequence.keys.of(sequence.tokens, last)
                for index in range(max(first, table.first), last):
                    pool.publish(table.blocks[index], keys[index])
            if (needed := layout.entries(end).start) > table.first:
                pool.release(table.blocks[table.first : needed])
                table.first = needed

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for name, table in parent.tables.items():
            child.tables[name] = self.layouts[name].fork(table, parent.computed)
            self.pools[name].hold(child.tables[name].held)

    def free(self, sequence: Sequence) -> None:
        for name, table in sequence.tables.items():
            self._release(sequence, name, table.held)
        sequence.tables = {}

    def hold_state(self, sequence: Sequence, uncached: bool = False) -> HeldState:
        """The blocks of the state after all its tokens, or only those that no prefix hit gave."""
        held = {}
        for name, layout in self.layouts.items():
            entries = layout.entries(len(sequence.tokens))
            skipped = sequence.cached // BLOCK_SIZE if uncached and layout.keeps_every_token else 0
            held[name] = sequence.tables[name].blocks[entries.start + skipped : entries.stop]
            self.pools[name].hold(held[name])
        return HeldState(held, self.pools)

    def find_prefix(self, sequence: Sequence) -> tuple[int, dict[str, list[int]]]:
        """The longest prefix that every group has: its length in blocks, and each group's hits.

        An imported state arrives whole, so then only the groups that keep every token are asked.
        """
        request, known = sequence.request, sequence.computed // BLOCK_SIZE
        # The last token always runs, since the next one comes from its logits.
        longest = (len(sequence.tokens) - 1) // BLOCK_SIZE
        keys = sequence.keys.of(sequence.tokens, longest)
        layouts = {
            name: layout
            for name, layout in self.layouts.items()
            if layout.keeps_every_token or not request.remote_prefill
        }
        for name, layout in layouts.items():
            if layout.keeps_every_token:
                longest = known + len(self.pools[name].match(keys[known:longest]))
        for blocks in range(longest if layouts else 0, known, -1):
            if request.image_around(blocks * BLOCK_SIZE):
                continue
            # The groups that keep every token go last: they have it, and are the slowest to ask.
            hits = {}
            for name in sorted(layouts, key=lambda name: layouts[name].keeps_every_token):
                wanted = layouts[name].prefix_keys(keys, known, blocks)
                hits[name] = self.pools[name].match(wanted)
                if len(hits[name]) < len(wanted):
                    break
            else:
                return blocks, hits
        return 0, {}

    def _first_blocks(
        self, sequence: Sequence, layout: GroupLayout, table: BlockTable, cached: int, chunk: int
    ) -> int:
        """How many blocks a sequence takes on admission, beyond those of its prefix."""
        tokens, request = len(sequence.tokens), sequence.request
        if sequence.pinned:
            tokens = max(tokens, request.longest)
        if not layout.keeps_every_token:
            ready = len(sequence.tokens) if request.remote_prefill else cached
            tokens = min(tokens, ready + chunk)
        return layout.entry_written(tokens - 1) + 1 - len(table.blocks)

    def _owed(self, sequence: Sequence, name: str, table: BlockTable, chunk: int) -> int:
        """The most blocks that a sequence and its unforked choices may yet take from a pool."""
        layout, request, choices = self.layouts[name], sequence.request, len(sequence.choices)
        peak = layout.peak(request.longest, request.largest_chunk(chunk))
        if layout.keeps_every_token:
            shared = len(sequence.tokens) // BLOCK_SIZE
            return peak - len(table.blocks) + (choices - 1) * (peak - shared)
        # A shared block does not return to the pool when this sequence moves on from it.
        return choices * peak - (self.pools[name].unshared(table.held) if sequence.tables else 0)

    def _is_snapshot_border(self, sequence: Sequence, border: int) -> bool:
        is_in_prompt = 0 < border < len(sequence.request.job.prompt.token_ids)
        return self.takes_snapshots and is_in_prompt and border % BLOCK_SIZE == 0

    def _release(self, sequence: Sequence, name: str, blocks: list[int]) -> None:
        if step := self._latest_step.get(sequence):
            step.to_release.append((self.pools[name], blocks))
        else:
            self.pools[name].release(blocks)
