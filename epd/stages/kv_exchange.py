"""Move a prompt's KV and recurrent state between replicas, whatever their tensor-parallel sizes.

One handle covers all of a model's cache groups. Its payload is [group, shard, block, head], where
a shard is one rank's heads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import groupby

from epd.engine.cache.groups import layout_of
from epd.engine.cache.manager import HeldState
from epd.engine.runner import Runner
from epd.errors import KvMismatch
from epd.layers.caches import CacheGroup, PagedKv, heads_of
from epd.protocol.handles import Extent, Handle, Transports
from epd.protocol.handover import KvHandle, KvLayout
from epd.protocol.messages import Job
from epd.protocol.prompt import BLOCK_SIZE
from epd.transfer.exports import Payload
from epd.transfer.extents import merged
from epd.transfer.peer import PeerRegion
from epd.transfer.pulls import Pull, Read
from epd.transfer.region import LocalRegion
from epd.transfer.transfers import Transfers


@dataclass(frozen=True, slots=True)
class _Pool:
    """Where a group's blocks lie in a rank's region. That is the same on every rank."""

    group: CacheGroup
    offset: int
    block_bytes: int
    head_bytes: int

    def extents(self, blocks: Sequence[int]) -> list[Extent]:
        return merged((self.offset + n * self.block_bytes, self.block_bytes) for n in blocks)


class KvExchange:
    def __init__(
        self,
        runner: Runner,
        model: str,
        regions: list[LocalRegion | PeerRegion],
        transfers: Transfers,
    ) -> None:
        """`regions` has each rank's `Runner.memory`, and `model` is the checkpoint's identity."""
        groups = runner.decoder.config.cache_groups
        self._pools = []
        for group in groups:
            pool = runner.pools[group.name]
            offset = int(pool.storage_offset()) * pool.itemsize
            self._pools.append(_Pool(group, offset, pool[0].nbytes, pool[0, 0].nbytes))
        # The model's identity vouches for the other groups, so the layout names only the first.
        spec, dtype = groups[0].spec, str(runner.decoder.kernels.dtype).removeprefix("torch.")
        size = spec.head_dim if isinstance(spec, PagedKv) else spec.size
        self._layout = KvLayout(spec.heads, len(groups[0].layers), BLOCK_SIZE, size, dtype, model)
        self._most_heads = max(group.spec.heads for group in groups)
        self._regions = regions
        self._transfers = transfers

    def export(
        self,
        holder: str,
        state: HeldState,
        job: Job,
        position_delta: int,
        transports: Transports,
        on_ready: Callable[[KvHandle], None],
    ) -> None:
        """As `Exports.start`. Of the ranks that keep copies of one head, only the first is read."""
        runs = [
            (region, pool.extents(state.blocks[pool.group.name]))
            for pool in self._pools
            for region in self._regions[:: max(len(self._regions) // pool.group.spec.heads, 1)]
        ]
        shards, digest = (
            min(len(self._regions), self._most_heads),
            job.prompt.digest(position_delta),
        )

        def wrap(handles: list[Handle]) -> None:
            on_ready(KvHandle(_tokens_of(job), digest, self._layout, shards, {"kv": handles[0]}))

        self._transfers.exports.start([Payload(runs, state.release)], holder, transports, wrap)

    def check(self, kv: KvHandle, job: Job, position_delta: int) -> None:
        for name in (field.name for field in fields(KvLayout)):
            theirs, ours = getattr(kv.layout, name), getattr(self._layout, name)
            if theirs != ours:
                raise KvMismatch(f"The KV has {name} {theirs}, but decode's has {name} {ours}.")
        if "kv" not in kv.regions or kv.shards < 1 or self._most_heads % kv.shards:
            raise KvMismatch("The kv_handle is damaged: it does not hold every head.")
        if kv.tokens != (tokens := _tokens_of(job)):
            raise KvMismatch(f"The KV is of {kv.tokens} tokens, but the prompt has {tokens}.")
        if kv.prompt_digest != job.prompt.digest(position_delta):
            raise KvMismatch("The KV is of another prompt, other images or another MRoPE delta.")

    def pull(
        self,
        kv: KvHandle,
        targets: HeldState,
        agents: Mapping[str, bytes],
        on_result: Callable[[Pull], None],
    ) -> None:
        """Fill `targets`, and release them once no read can write to them any more."""
        extents = [e for pool in self._pools for e in pool.extents(targets.blocks[pool.group.name])]
        reads = [
            Read(kv.regions["kv"], region, extents, merged(self._wanted(kv, targets, rank)))
            for rank, region in enumerate(self._regions)
        ]
        self._transfers.pulls.pull(reads, agents, lambda _: targets.release(), on_result=on_result)

    def _wanted(self, kv: KvHandle, targets: HeldState, rank: int) -> Iterator[Extent]:
        """Where in the payload a rank's heads of each target block lie."""
        offset = 0
        for pool in self._pools:
            heads, head_bytes = pool.group.spec.heads, pool.head_bytes
            count = len(layout_of(pool.group).entries(kv.tokens))
            each = heads // min(kv.shards, heads)
            runs = _by_shard(heads_of(heads, rank, len(self._regions)), each)
            for block in range(count - len(targets.blocks[pool.group.name]), count):
                for shard, own in runs:
                    first = (shard * count + block) * each + own[0] % each
                    yield offset + first * head_bytes, len(own) * head_bytes
            offset += count * heads * head_bytes


def _by_shard(heads: range, each: int) -> list[tuple[int, list[int]]]:
    return [(shard, list(own)) for shard, own in groupby(heads, lambda head: head // each)]


def _tokens_of(job: Job) -> int:
    return len(job.prompt.token_ids) + len(job.generated)
