"""The encode stage: pixels to embeddings, once for each item however many ask."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from epd.engine.core import Unlocked
from epd.errors import EpdError, OutOfMemory, WorkerError, WorkerLost
from epd.kernels.device import finish, guarded
from epd.models.family import PartPixels, VisionTower
from epd.protocol.handles import Handle, Transports
from epd.protocol.messages import (
    Consumer,
    Emit,
    Encode,
    Encoded,
    Failed,
    NeedPixels,
    StageCounts,
    SupplyPixels,
    Timed,
)
from epd.protocol.prompt import Box, PartKey
from epd.stages.encoder_cache import EncoderCache, Entry
from epd.stages.pixel_inbox import Delivery, PixelInbox
from epd.transfer.exports import Payload
from epd.transfer.pulls import Pull
from epd.transfer.region import Bytes
from epd.transfer.transfers import Transfers

# Pixels are ten times their embeddings, so they are asked for only a few batches ahead.
_BACKLOG_BATCHES = 16


@dataclass(slots=True)
class _Request:
    """Its `due` is how many tokens the stage would have encoded when done with it, had it begun at
    once. The lowest goes first, so a short request passes a long one, and none waits for ever."""

    command: Encode
    due: int
    entries: dict[PartKey, Entry] | None = None  # None until the cache has room
    untold: list[Entry] | None = None  # None until the first `Encoded`
    since: float | None = field(default_factory=time.time)  # None once a part of it has run


@dataclass(frozen=True, slots=True)
class _Landed:
    pixels: Bytes
    keep: Box | None
    delivery: Delivery
    due: int


class EncodeStage:
    def __init__(
        self,
        tower: VisionTower,
        cache: EncoderCache,
        inbox: PixelInbox,
        transfers: Transfers,
        emit: Emit,
        max_batch_tokens: int,
    ) -> None:
        self.counts = StageCounts()
        self._tower = tower
        self._cache = cache
        self._inbox = inbox
        self._transfers = transfers
        self._emit = emit
        self._max_batch_tokens = max_batch_tokens
        self._requests: dict[str, _Request] = {}
        self._encoded_tokens = 0
        self._asked: dict[PartKey, Entry] = {}
        self._queue: dict[Entry, _Landed] = {}

    @property
    def requests(self) -> Collection[str]:
        return self._requests

    def submit(self, command: Encode) -> None:
        self._cache.check_fits(parts := command.parts)
        new = [tokens for key, tokens in parts.items() if key not in self._cache]
        self._requests[command.request_id] = _Request(command, self._encoded_tokens + sum(new))
        self.counts.cache_queries += len(parts)
        self.counts.cache_hits += len(parts) - len(new)

    def supply(self, command: SupplyPixels) -> None:
        if command.request_id in self._requests:
            self._inbox.expect(command)

    def advance(self) -> None:
        for delivery, pull in self._inbox.collect():
            self._land(delivery, pull)
            self._inbox.release(delivery)
        for request in list(self._requests.values()):
            if request.entries is None:
                request.entries = self._cache.acquire(request.command.parts)
                if request.entries is None:
                    return  # in order, or small requests would starve a large one
            if request.untold != []:
                self._serve(request, request.entries)

    def release(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        entries = list((request.entries or {}).values()) if request else []
        self._inbox.cancel(request_id)
        self._cache.release(entries)
        for entry in entries:
            if self._asked.get(entry.key) is entry and entry.filler == request_id:
                del self._asked[entry.key]
                entry.filler = None  # another request that waits for it is asked instead
            if not entry.holders and (landed := self._queue.pop(entry, None)):
                self._inbox.release(landed.delivery)

    def step(self, unlocked: Unlocked) -> bool:
        """Encode the first parts that fit one batch. Returns whether there were any."""
        batch: dict[Entry, _Landed] = {}
        room = self._max_batch_tokens
        for entry in sorted(self._queue, key=lambda entry: self._queue[entry].due):
            if (room := room - entry.tokens) < 0 and batch:
                break
            batch[entry] = self._queue.pop(entry)
        if not batch:
            return False
        self._cache.hold(batch)
        self._count(batch)
        start = time.time()
        try:
            with unlocked():
                outputs = self._encode(batch)
        except WorkerLost:
            raise
        except EpdError as error:
            self._fail(batch, error)
        else:
            self._commit(batch, start, outputs)
        return True

    def _land(self, delivery: Delivery, pull: Pull) -> None:
        request_id, mm_hash = delivery.command.request_id, delivery.command.mm_hash
        if pull.error:
            self._emit(Failed(request_id, pull.error))
            return
        span = delivery.start, time.time(), pull.transport, pull.nbytes
        self._emit(Timed(request_id, "pull_pixels", *span))
        for part, pixels in delivery.parts():
            if entry := self._asked.pop((mm_hash, part.index), None):
                delivery.holders += 1
                self._queue[entry] = _Landed(
                    pixels, part.keep, delivery, self._requests[request_id].due
                )

    def _serve(self, request: _Request, entries: dict[PartKey, Entry]) -> None:
        request_id, consumer = request.command.request_id, request.command.consumer
        untold = request.untold or list(entries.values())
        if error := next((entry.error for entry in untold if entry.error), None):
            self._emit(Failed(request_id, error))
            return
        self._ask_for_pixels(request, [entry for entry in untold if entry.unclaimed])
        ready = [entry for entry in untold if entry.ready]
        last = len(ready) == len(untold)
        # Not before its turn: the later stages would keep blocks and a place for it meanwhile.
        has_news = request.since is None and (ready or request.untold is None)
        if last or (consumer and has_news):
            request.untold = [entry for entry in untold if not entry.ready]
            handles = self._export(request_id, ready, consumer) if consumer and ready else {}
            agents = self._transfers.agents
            self._emit(Encoded(request_id, handles, last, self._cache.origin, agents))
        if last and consumer:  # leases hold them now; without one, this worker's prefill needs them
            self.release(request_id)

    def _ask_for_pixels(self, request: _Request, missing: list[Entry]) -> None:
        request_id = request.command.request_id
        for mm_hash in dict.fromkeys(entry.key[0] for entry in missing):
            if self._backlog(request.due) >= _BACKLOG_BATCHES * self._max_batch_tokens:
                return
            wanted = {entry.key: entry for entry in missing if entry.key[0] == mm_hash}
            for entry in wanted.values():
                entry.filler = request_id
            self._asked |= wanted
            self._emit(NeedPixels(request_id, mm_hash, tuple(index for _, index in wanted)))

    def _backlog(self, due: int) -> int:
        """The tokens whose pixels have been asked for, and that will run before those of `due`."""
        asked = (e for e in self._asked.values() if self._requests[e.filler or ""].due <= due)
        landed = (entry for entry, pixels in self._queue.items() if pixels.due <= due)
        return sum(entry.tokens for entry in (*asked, *landed))

    def _export(
        self, holder: str, entries: list[Entry], consumer: Consumer
    ) -> dict[PartKey, Handle]:
        cache = self._cache
        cache.hold(entries)
        payloads = [
            Payload([(cache.region, cache.extents(entry))], partial(cache.release, [entry]))
            for entry in entries
        ]
        crowded = consumer.unhurried and 2 * cache.held_bytes > cache.nbytes
        exported = self._transfers.exports.export(
            payloads, holder, Transports() if crowded else consumer.transports
        )
        return {entry.key: handle for entry, handle in zip(entries, exported, strict=True)}

    def _count(self, batch: dict[Entry, _Landed]) -> None:
        self.counts.batches += 1
        self.counts.batched += len(batch)
        for entry in batch:
            self._encoded_tokens += entry.tokens
            if (request := self._requests.get(entry.filler or "")) and request.since:
                self.counts.started += 1
                self.counts.queue_seconds += time.time() - request.since
                request.since = None

    def _encode(self, batch: dict[Entry, _Landed]) -> Sequence[Tensor]:
        device = self._cache.table.device
        with guarded(device):
            outputs = self._tower(
                [PartPixels(torch.from_numpy(p.pixels).to(device), p.keep) for p in batch.values()]
            )
            finish(device)  # here, where the worker's lock is not held
        for entry, output in zip(batch, outputs, strict=True):
            if len(output) != entry.tokens:
                raise WorkerError(f"A part gave {len(output)} tokens; {entry.tokens} were planned.")
        return outputs

    def _commit(self, batch: dict[Entry, _Landed], start: float, outputs: Sequence[Tensor]) -> None:
        for entry, output in zip(batch, outputs, strict=True):
            self._cache.write(entry, output)
        for request_id in {entry.filler for entry in batch if entry.filler}:
            self._emit(Timed(request_id, "encode", start, time.time()))
        self._let_go(batch)

    def _fail(self, batch: dict[Entry, _Landed], error: EpdError) -> None:
        if isinstance(error, OutOfMemory):  # the largest part fails, and the others go again
            largest = max(batch, key=lambda entry: entry.tokens)
            spared = {e: batch.pop(e) for e in list(batch) if e is not largest and e.holders > 1}
            self._queue = spared | self._queue
            self._cache.release(spared)
        for entry in batch:
            self._cache.fail(entry, error)
        self._let_go(batch)

    def _let_go(self, batch: dict[Entry, _Landed]) -> None:
        self._cache.release(batch)
        for landed in batch.values():
            self._inbox.release(landed.delivery)
