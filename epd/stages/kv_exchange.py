"""Move KV blocks between replicas, whatever their tensor-parallel sizes."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from itertools import groupby

from epd.engine.cache.blocks import BlockPool
from epd.engine.sequence import Sequence, blocks_for
from epd.errors import KvMismatch
from epd.models.decoder_config import kv_heads_of
from epd.protocol.handles import Extent, Transports
from epd.protocol.handover import KvHandle, KvLayout
from epd.protocol.messages import Consumer
from epd.transfer.exports import Payload
from epd.transfer.extents import merged
from epd.transfer.peer import PeerRegion
from epd.transfer.pulls import Pull, Read
from epd.transfer.region import LocalRegion
from epd.transfer.transfers import Transfers


class KvExchange:
    def __init__(
        self,
        layout: KvLayout,
        pool: BlockPool,
        regions: list[LocalRegion | PeerRegion],
        transfers: Transfers,
    ) -> None:
        """`regions` has each rank's pool. A block has the same number in all of them."""
        self._layout = layout
        self._pool = pool
        self._regions = regions
        self._transfers = transfers

    def export(self, sequence: Sequence, consumer: Consumer) -> KvHandle:
        """Of ranks that keep copies of one head, only the first is read."""
        pool, blocks = self._pool, sequence.blocks[: blocks_for(sequence.computed)]
        shards = self._regions[:: max(len(self._regions) // self._layout.kv_heads, 1)]
        pool.hold(blocks)
        payload = Payload([(s, s.extents(blocks)) for s in shards], partial(pool.release, blocks))
        transports = (
            Transports()
            if consumer.unhurried and pool.held > pool.available
            else consumer.transports
        )
        [handle] = self._transfers.exports.export([payload], sequence.id, transports)
        return KvHandle(
            sequence.computed, _digest(sequence), self._layout, len(shards), {"kv": handle}
        )

    def check(self, kv: KvHandle, sequence: Sequence) -> None:
        tokens = len(sequence.tokens)
        for name in (field.name for field in fields(KvLayout)):
            theirs, ours = getattr(kv.layout, name), getattr(self._layout, name)
            if theirs != ours:
                raise KvMismatch(f"The KV has {name} {theirs}, but decode's has {name} {ours}.")
        if "kv" not in kv.regions or kv.shards < 1 or self._layout.kv_heads % kv.shards:
            raise KvMismatch("The kv_handle is damaged: it does not hold every head.")
        if kv.tokens != tokens:
            raise KvMismatch(f"The KV is of {kv.tokens} tokens, but the prompt has {tokens}.")
        if kv.prompt_digest != _digest(sequence):
            raise KvMismatch("The KV is of another prompt, other images or another MRoPE delta.")

    def pull(
        self, kv: KvHandle, first: int, blocks: list[int], agents: Mapping[str, bytes]
    ) -> Pull:
        """Fill `blocks` with the handle's, from number `first` on. Each rank gets its own heads."""
        reads = []
        for rank, region in enumerate(self._regions):
            heads = kv_heads_of(self._layout.kv_heads, rank, len(self._regions))
            wanted = _where(kv, first, heads, region.descriptor.block_bytes // len(heads))
            reads.append(Read(kv.regions["kv"], region, region.extents(blocks), wanted))
        self._pool.hold(blocks)
        return self._transfers.pulls.pull(reads, agents, lambda _: self._pool.release(blocks))


def _digest(sequence: Sequence) -> str:
    return sequence.prompt.digest(sequence.position_delta)


def _where(kv: KvHandle, first: int, heads: range, head_bytes: int) -> list[Extent]:
    """Where `heads` of each block lie in the payload, which is [shard, block, head]."""
    each, count = kv.layout.kv_heads // kv.shards, blocks_for(kv.tokens)
    runs = [(shard, list(own)) for shard, own in groupby(heads, lambda head: head // each)]
    return merged(
        (((shard * count + block) * each + own[0] % each) * head_bytes, len(own) * head_bytes)
        for block in range(first, count)
        for shard, own in runs
    )
