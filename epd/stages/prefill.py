"""The prefill stage: a prompt and its embeddings to KV and the first token."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from epd.engine.sequence import Sequence
from epd.errors import EmbeddingMismatch, EpdError, MissingItem, PlaceholderMismatch
from epd.protocol.handles import Handle
from epd.protocol.handover import DisaggregatedParams, EncodedItem
from epd.protocol.messages import (
    Consumer,
    Emit,
    Encoded,
    Failed,
    Generate,
    Origin,
    Prefilled,
    Timed,
    Token,
)
from epd.protocol.prompt import MediaItem, PartKey, parts_of
from epd.stages.encoder_cache import EncoderCache, Entry
from epd.stages.generation import Generation
from epd.stages.kv_exchange import KvExchange
from epd.transfer.pulls import Pull, Read
from epd.transfer.transfers import Transfers


@dataclass(slots=True)
class _Request:
    sequence: Sequence
    params: DisaggregatedParams
    consumer: Consumer | None
    coming: frozenset[str]
    handles: dict[PartKey, Handle]
    agents: dict[str, bytes]
    entries: dict[PartKey, Entry] | None = None  # None until it has blocks and the cache has room
    awaited: dict[Entry, int] = field(default_factory=dict)  # each with its first placeholder


@dataclass(frozen=True, slots=True)
class _Landing:
    """Embeddings on their way. They outlive the request that pulls them: others may wait too."""

    request_id: str
    entries: list[Entry]
    pull: Pull
    start: float


class PrefillStage:
    def __init__(
        self,
        generation: Generation,
        cache: EncoderCache,
        exchange: KvExchange,
        transfers: Transfers,
        emit: Emit,
        on_prefilled: Callable[[str], None],
    ) -> None:
        self._generation = generation
        self._cache = cache
        self._exchange = exchange
        self._transfers = transfers
        self._emit = emit
        self._on_prefilled = on_prefilled
        self._requests: dict[str, _Request] = {}
        self._landings: list[_Landing] = []

    @property
    def requests(self) -> Collection[str]:
        return self._requests

    def submit(self, command: Generate) -> None:
        items = command.job.prompt.items
        self._cache.check_fits(parts_of(items))
        for encoded in command.params.ec_items.values():
            self._check_origin(Origin(encoded.width, encoded.dtype, encoded.model))
        for item in items:
            if item.mm_hash in command.params.ec_items:
                _check_count(item, command.params.ec_items[item.mm_hash])
        sequence = self._generation.add(command.request_id, command.job)
        self._generation.position(sequence, command.params)
        params = command.params
        handles = {
            (mm_hash, index): handle
            for mm_hash, item in params.ec_items.items()
            for index, handle in enumerate(item.parts)
        }
        self._requests[command.request_id] = _Request(
            sequence, params, command.consumer, command.coming, handles, dict(params.agents)
        )

    def supply(self, command: Encoded) -> None:
        if request := self._requests.get(command.request_id):
            self._check_origin(command.origin)
            request.handles.update(command.parts)
            request.agents.update(command.agents)

    def advance(self) -> None:
        self._land()
        cache_is_full = False
        for request_id, request in list(self._requests.items()):
            if request.entries is None and request.sequence.blocks:
                parts = _uncomputed_parts(request.sequence)
                if parts and cache_is_full:
                    continue  # in order, or small requests would starve a large one
                request.entries = self._cache.acquire(parts)
                if request.entries is None:
                    cache_is_full = True
                    continue
                self._start(request, request.entries)
            try:
                if request.awaited:
                    self._gather(request)
            except EpdError as error:
                self._emit(Failed(request_id, error))

    def release(self, request_id: str) -> None:
        if (request := self._requests.pop(request_id, None)) and request.entries:
            self._cache.release(request.entries.values())

    def _check_origin(self, theirs: Origin) -> None:
        own = self._cache.origin
        if (theirs.width, theirs.dtype) != (own.width, own.dtype):
            raise EmbeddingMismatch(
                f"Embeddings of width {theirs.width} in {theirs.dtype} were handed to a model "
                f"of width {own.width} in {own.dtype}."
            )
        if theirs.model != own.model:
            raise EmbeddingMismatch(
                f"The embeddings are of another model ({theirs.model}) than this ({own.model})."
            )

    def _start(self, request: _Request, entries: dict[PartKey, Entry]) -> None:
        sequence = request.sequence
        for item in sequence.prompt.items:
            for key, indices in _placeholders(item).items():
                if entry := entries.get(key):
                    sequence.media_rows.update(zip(indices, entry.rows(), strict=True))
                    request.awaited.setdefault(entry, indices[0])
        self._generation.prefill(sequence, partial(self._on_first_tokens, request))

    def _gather(self, request: _Request) -> None:
        """Pull what can be pulled, and let the sequence run up to the first part that it lacks."""
        request.awaited = {e: index for e, index in request.awaited.items() if not e.ready}
        for entry in request.awaited:
            if entry.error:
                raise entry.error
        unclaimed = [entry for entry in request.awaited if entry.unclaimed]
        for mm_hash, index in (entry.key for entry in unclaimed):
            if mm_hash not in request.coming and (mm_hash, index) not in request.handles:
                raise MissingItem(f"ec_items has no embeddings for item {mm_hash}.")
        if offered := [entry for entry in unclaimed if entry.key in request.handles]:
            self._pull(request, offered)
        # Text goes ahead of parts that are being encoded. A pull is too brief for an extra step.
        if all(entry.key in request.handles for entry in request.awaited) and request.awaited:
            request.sequence.horizon = request.sequence.horizon or 0
        else:
            request.sequence.horizon = min(request.awaited.values(), default=None)

    def _pull(self, request: _Request, entries: list[Entry]) -> None:
        cache = self._cache
        reads = [Read(request.handles[e.key], cache.region, cache.extents(e)) for e in entries]
        for entry in entries:
            entry.filler = request.sequence.id
        cache.hold(entries)  # for the reads
        cache.hold(entries)  # for the landing
        pull = self._transfers.pulls.pull(reads, request.agents, lambda _: cache.release(entries))
        self._landings.append(_Landing(request.sequence.id, entries, pull, time.time()))

    def _land(self) -> None:
        for landing in list(self._landings):
            pull = landing.pull
            if pull.error:
                for entry in landing.entries:
                    self._cache.fail(entry, pull.error)
            elif pull.succeeded:
                for entry in landing.entries:
                    entry.ready = True
                span = landing.start, time.time(), pull.transport, pull.nbytes
                self._emit(Timed(landing.request_id, "pull_embeddings", *span))
            else:
                continue
            self._landings.remove(landing)
            self._cache.release(landing.entries)

    def _on_first_tokens(self, request: _Request, tokens: list[Token]) -> None:
        sequence, handover = request.sequence, None
        sequence.media_rows = {}
        self.release(sequence.id)
        self._on_prefilled(sequence.id)
        if request.consumer:
            handover = self._hand_over(request, request.consumer, tokens)
            self._generation.release(sequence.id)
        else:
            self._generation.decode(sequence, tokens)
        self._emit(Prefilled(sequence.id, tuple(tokens), sequence.cached, handover))

    def _hand_over(
        self, request: _Request, consumer: Consumer, tokens: list[Token]
    ) -> DisaggregatedParams:
        sequence, kv = request.sequence, None
        if not all(token.finish for token in tokens):
            kv = self._exchange.export(sequence, consumer)
        return replace(
            request.params,
            request_type="generation_only",
            ec_items={},
            ctx_request_id=sequence.id,
            kv_handle=kv,
            first_gen_tokens=tuple(token.token for token in tokens),
            first_gen_log_probs=tuple(token.logprobs for token in tokens if token.logprobs),
            agents=self._transfers.agents,
        )


def _check_count(item: MediaItem, encoded: EncodedItem) -> None:
    if encoded.part_tokens != item.part_tokens or len(encoded.parts) != len(item.part_tokens):
        raise PlaceholderMismatch(
            f"Item {item.mm_hash} has {sum(item.part_tokens)} placeholders in the prompt, but "
            f"{sum(encoded.part_tokens)} embeddings in {len(encoded.parts)} parts."
        )


def _placeholders(item: MediaItem) -> dict[PartKey, list[int]]:
    """The indices in the prompt that each part fills."""
    indices = (index for span in item.spans for index in range(span.start, span.end))
    return {key: [next(indices) for _ in range(n)] for key, n in parts_of([item]).items()}


def _uncomputed_parts(sequence: Sequence) -> dict[PartKey, int]:
    """A part that lies wholly under a prefix hit needs no embeddings."""
    return {
        key: len(indices)
        for item in sequence.prompt.items
        for key, indices in _placeholders(item).items()
        if indices[-1] >= sequence.computed
    }
