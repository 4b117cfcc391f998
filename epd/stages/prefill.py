"""The prefill stage: a prompt and its embeddings to KV and the first token."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from epd.engine.core import Engine
from epd.engine.outputs import Admitted, FirstTokens
from epd.errors import EmbeddingMismatch, EpdError, MissingItem, PlaceholderMismatch
from epd.protocol.handles import Handle, Transports
from epd.protocol.handover import EncodedItem, KvHandle
from epd.protocol.messages import (
    EmbeddingFormat,
    Emit,
    Encoded,
    Failed,
    Generate,
    Prefilled,
    SpanEvent,
)
from epd.protocol.prompt import MediaItem, PartKey, parts_of
from epd.stages.cache_waiters import CacheWaiters
from epd.stages.encoder_cache import EncoderCache, Entry
from epd.stages.kv_exchange import KvExchange
from epd.stages.positions import check_positions
from epd.transfer.pulls import Pull, Read
from epd.transfer.transfers import Transfers


@dataclass(eq=False, slots=True)
class _Prompt:
    """What this stage adds to a request of the engine: where its embeddings come from."""

    command: Generate
    handles: dict[PartKey, Handle]
    agents: dict[str, bytes]
    cached_tokens: int = 0
    entries: list[Entry] = field(default_factory=list)  # once it has blocks and the cache has room
    awaited: dict[Entry, int] = field(default_factory=dict)  # each with its first placeholder
    runs_up_to: int = 0  # the placeholder before which the engine has been told to stop


class PrefillStage:
    def __init__(
        self,
        engine: Engine,
        cache: EncoderCache,
        exchange: KvExchange,
        transfers: Transfers,
        emit: Emit,
    ) -> None:
        self._engine = engine
        self._cache = cache
        self._exchange = exchange
        self._transfers = transfers
        self._emit = emit
        self._prompts: dict[str, _Prompt] = {}
        self._waiters: CacheWaiters[_Prompt] = CacheWaiters(cache)
        self._with_news: dict[_Prompt, None] = {}  # a handle has come, or an entry has changed
        cache.listeners.append(self._on_entry_changed)

    @property
    def requests(self) -> Collection[str]:
        return self._prompts

    def submit(self, command: Generate) -> None:
        params, prompt = command.params, command.job.prompt
        self._cache.check_fits(parts_of(prompt.items))
        for encoded in params.ec_items.values():
            self._check_origin(EmbeddingFormat(encoded.width, encoded.dtype, encoded.model))
        for item in prompt.items:
            if item.mm_hash in params.ec_items:
                _check_count(item, params.ec_items[item.mm_hash])
        check_positions(params, prompt, self._engine.runner.decoder.config)
        ids = None if params.mrope_position_ids is None else np.array(params.mrope_position_ids).T
        self._engine.add(command.request_id, command.job, ids, params.mrope_position_deltas or 0)
        handles = {
            (mm_hash, index): handle
            for mm_hash, item in params.ec_items.items()
            for index, handle in enumerate(item.parts)
        }
        self._prompts[command.request_id] = _Prompt(command, handles, dict(params.agents))

    def supply(self, command: Encoded) -> None:
        if prompt := self._prompts.get(command.request_id):
            self._check_origin(command.origin)
            prompt.handles.update(command.parts)
            prompt.agents.update(command.agents)
            self._with_news[prompt] = None

    def on_admitted(self, event: Admitted) -> None:
        if (prompt := self._prompts.get(event.request_id)) and prompt.command.job.prompt.items:
            prompt.cached_tokens = event.cached_tokens
            if parts := _uncached_parts(prompt):
                self._waiters.add(prompt, parts)
            else:
                self._engine.supply_embeddings(event.request_id, {}, None)

    def advance(self) -> None:
        rows = {}
        for prompt, entries in self._waiters.admit():
            prompt.entries, rows[prompt] = list(entries.values()), _assign_rows(prompt, entries)
            self._with_news[prompt] = None
        with_news, self._with_news = self._with_news, {}
        for prompt in (prompt for prompt in with_news if prompt.awaited):
            request_id = prompt.command.request_id
            try:
                self._gather(prompt)
            except EpdError as error:
                self._emit(Failed(request_id, error))
                continue
            first_missing = prompt.runs_up_to if prompt.awaited else None
            self._engine.supply_embeddings(request_id, rows.get(prompt, {}), first_missing)

    def on_first_tokens(self, event: FirstTokens) -> None:
        """Hand the prompt's state over to another worker, or else decode here."""
        if not (prompt := self._prompts.get(request_id := event.request_id)):
            return
        self.release(request_id)
        command, consumer = prompt.command, prompt.command.consumer
        going = {token.choice: token.token for token in event.tokens if not token.finish}
        report = partial(self._report, command, event)
        if not going:
            self._engine.abort(request_id)
            report(None)
        elif not consumer:
            self._engine.start_decoding(request_id, going)
            report(None)
        else:
            state = self._engine.export_state(request_id)
            # A consumer that may take minutes gets a copy, if its lease would crowd the pool.
            is_crowded = consumer.is_external and self._engine.is_crowded
            transports = Transports() if is_crowded else consumer.transports
            delta = command.params.mrope_position_deltas or 0
            self._engine.abort(request_id)
            self._exchange.export(request_id, state, command.job, delta, transports, report)

    def release(self, request_id: str) -> None:
        if prompt := self._prompts.pop(request_id, None):
            self._with_news.pop(prompt, None)
            self._waiters.remove(prompt, prompt.entries)
            self._cache.release(prompt.entries)

    def _on_entry_changed(self, entry: Entry) -> None:
        self._with_news.update(dict.fromkeys(self._waiters.of(entry)))

    def _check_origin(self, theirs: EmbeddingFormat) -> None:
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

    def _gather(self, prompt: _Prompt) -> None:
        """Pull the embeddings that can be pulled, and see how far the prompt can run so far."""
        prompt.awaited = {e: index for e, index in prompt.awaited.items() if not e.ready}
        for entry in prompt.awaited:
            if entry.error:
                raise entry.error
        unclaimed = [entry for entry in prompt.awaited if entry.unclaimed]
        for mm_hash, index in (entry.key for entry in unclaimed):
            if mm_hash not in prompt.command.coming and (mm_hash, index) not in prompt.handles:
                raise MissingItem(f"ec_items has no embeddings for item {mm_hash}.")
        if offered := [entry for entry in unclaimed if entry.key in prompt.handles]:
            self._pull(prompt, offered)
        # Text goes ahead of parts that are being encoded. A pull is too brief for an extra step.
        if any(entry.key not in prompt.handles for entry in prompt.awaited):
            prompt.runs_up_to = min(prompt.awaited.values())

    def _pull(self, prompt: _Prompt, entries: list[Entry]) -> None:
        cache, request_id = self._cache, prompt.command.request_id
        reads = [Read(prompt.handles[e.key], cache.region, cache.extents(e)) for e in entries]
        for entry in entries:
            entry.producer = request_id
        cache.hold(entries)  # until no read can write to them
        cache.hold(entries)  # until `_on_pulled` has marked them
        on_result = partial(self._on_pulled, request_id, entries, time.time())
        self._transfers.pulls.pull(
            reads, prompt.agents, lambda _: cache.release(entries), on_result=on_result
        )

    def _on_pulled(self, request_id: str, entries: list[Entry], start: float, pull: Pull) -> None:
        """The request may have ended meanwhile, while others still wait for the same parts."""
        for entry in entries:
            if pull.error:
                self._cache.fail(entry, pull.error)
            else:
                self._cache.mark_ready(entry)
        if not pull.error:
            span = start, time.time(), pull.transport, pull.nbytes
            self._emit(SpanEvent(request_id, "pull_embeddings", *span))
        self._cache.release(entries)

    def _report(self, command: Generate, event: FirstTokens, kv: KvHandle | None) -> None:
        request_id, tokens, handover = command.request_id, event.tokens, None
        if command.consumer:
            handover = replace(
                command.params,
                request_type="generation_only",
                ec_items={},
                ctx_request_id=request_id,
                lora_digest=command.job.prompt.lora,
                kv_handle=kv,
                first_gen_tokens=tuple(token.token for token in tokens),
                first_gen_log_probs=tuple(token.logprobs for token in tokens if token.logprobs),
                agents=self._transfers.agents,
            )
        self._emit(Prefilled(request_id, tokens, event.cached_tokens, handover))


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


def _uncached_parts(prompt: _Prompt) -> dict[PartKey, int]:
    """A part that lies wholly under a prefix hit needs no embeddings."""
    return {
        key: len(indices)
        for item in prompt.command.job.prompt.items
        for key, indices in _placeholders(item).items()
        if indices[-1] >= prompt.cached_tokens
    }


def _assign_rows(prompt: _Prompt, entries: dict[PartKey, Entry]) -> dict[int, int]:
    """The row of the encoder cache that each placeholder takes. The prompt now awaits `entries`."""
    rows: dict[int, int] = {}
    for item in prompt.command.job.prompt.items:
        for key, indices in _placeholders(item).items():
            if entry := entries.get(key):
                rows.update(zip(indices, entry.rows(), strict=True))
                prompt.awaited.setdefault(entry, indices[0])
    return rows
