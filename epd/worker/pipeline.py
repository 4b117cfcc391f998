"""The stages of one worker, wired together. It has no thread: `Worker` adds those."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from epd.engine.core import Engine, Unlocked
from epd.engine.outputs import Admitted, FirstTokens
from epd.errors import EpdError, HandoverError, LeaseExpired, ModelError, WorkerError, WorkerLost
from epd.kernels.reference import Kernels
from epd.models.family import VisionTower
from epd.protocol.handover import handles_in
from epd.protocol.messages import (
    Command,
    Counts,
    Decline,
    Encode,
    Encoded,
    Event,
    ExportPrefix,
    Failed,
    Generate,
    ImportPrefix,
    Load,
    LoadLora,
    LoraLoaded,
    Release,
    Renew,
    Reserve,
    Stop,
    SupplyPixels,
    UnloadLora,
    WorkCommand,
)
from epd.stages.decode import DecodeStage
from epd.stages.encode import EncodeStage
from epd.stages.encoder_cache import EncoderCache
from epd.stages.kv_exchange import KvExchange
from epd.stages.pixel_inbox import PixelInbox
from epd.stages.prefill import PrefillStage
from epd.stages.prefix_exchange import PrefixExchange
from epd.stages.stage import Stage
from epd.transfer.peer import PeerRegion
from epd.transfer.transfers import Transfers
from epd.worker.adapters import AdapterStore

logger = logging.getLogger(__name__)

_EXPIRY_SECONDS = 0.1  # how often deadlines are looked through
_GRAMMAR_POLL_SECONDS = 0.001


@dataclass(frozen=True, slots=True)
class VisionEncoder:
    tower: VisionTower
    kernels: Kernels
    inbox: PixelInbox
    max_batch_tokens: int
    runs_ahead: bool = False


@dataclass(frozen=True, slots=True)
class LanguageModel:
    engine: Engine
    exchange: KvExchange
    peers: Sequence[PeerRegion]  # the other ranks


class Pipeline:
    def __init__(
        self,
        role: str,
        transfers: Transfers,
        lease_seconds: float,
        clock: Callable[[], float],
        *,
        vision: VisionEncoder | None,
        cache: EncoderCache | None,
        language: LanguageModel | None,
        store: AdapterStore,
    ) -> None:
        self.transfers = transfers
        self.admissions = 0  # how many requests the engine has admitted
        self._role = role
        self._lease_seconds = lease_seconds
        self._clock = clock
        self._deadlines: dict[str, float] = {}  # of every request that may hold something
        self._next_expiry = 0.0
        # The engine and the stages share one queue, which keeps their events in order.
        self._events: deque[Any] = language.engine.outputs if language else deque()
        self._cache = cache
        self._vision = vision
        self._language = language
        self._store = store

        emit = self._emit
        self._encode = self._prefill = self._decode = self._engine = self._prefixes = None
        if vision and cache:
            self._encode = EncodeStage(
                vision.tower,
                cache,
                vision.inbox,
                transfers,
                emit,
                vision.max_batch_tokens,
                vision.kernels.tower_lora,
                store.adapters,
                vision.runs_ahead,
            )
        if language:
            self._engine, exchange = language.engine, language.exchange
            self._prefixes = PrefixExchange(self._engine, exchange, transfers, emit)
            if cache:
                self._prefill = PrefillStage(self._engine, cache, exchange, transfers, emit)
            if "D" in role:
                self._decode = DecodeStage(self._engine, exchange, emit)
        self._stages: list[Stage] = [s for s in (self._encode, self._prefill, self._decode) if s]
        self._steps = deque(each.step for each in (self._encode, self._engine) if each)

    @property
    def awaits_poll(self) -> bool:
        """Whether something is under way whose end only `poll` can see."""
        return self.transfers.active or bool(self._engine and self._engine.grammars.is_busy)

    @property
    def poll_seconds(self) -> float:
        is_compiling = self._engine and self._engine.grammars.is_busy
        return _GRAMMAR_POLL_SECONDS if is_compiling else self.transfers.poll_seconds

    def pace_with(self, pace: Callable[[], None]) -> None:
        """A tile takes a second on a CPU, so the tower calls `pace` within each layer."""
        if self._vision:
            self._vision.kernels.pace = pace

    def load(self) -> Load:
        in_stages = (request for stage in self._stages for request in stage.requests)
        load = Load(
            running=len({*in_stages, *(self._engine.requests if self._engine else ())}),
            leases=len(self.transfers.leases),
            fallbacks=tuple(detour.reason for detour in self.transfers.detours.copy().values()),
        )
        if self._engine:
            load = replace(load, kv_blocks_held=self._engine.cache.held)
        if self._cache:
            load = replace(
                load,
                encoder_cache_bytes=self._cache.used_bytes,
                encoder_cache_bytes_held=self._cache.held_bytes,
            )
        return load

    def counts(self) -> Counts:
        encode, engine, pulls = self._encode, self._engine, self.transfers.pulls
        stages = {"encode": copy(encode.counts)} if encode else {}
        if engine:
            own = {n: c for n, c in engine.stats.counts.items() if n[0].upper() in self._role}
            stages |= {name: copy(counts) for name, counts in own.items()}
        draft = engine.speculator.model if engine and engine.speculator else None
        return Counts(
            stages,
            dict(pulls.bytes),
            dict(pulls.seconds),
            dict(self.transfers.exports.fallbacks),
            kv_usage=engine.cache.usage if engine else None,
            kv_sequences=engine.admitted if engine else 0,
            encode_queue=len(encode.requests) if encode else 0,
            fastest_decode_step=engine.stats.fastest_decode_step if engine else None,
            draft_model_bytes=draft.nbytes if draft else 0,
        )

    def handle(self, command: Command) -> None:
        match command:
            case Renew():
                deadline = self._clock() + (command.seconds or self._lease_seconds)
                known = self._deadlines.keys() & command.request_ids
                self._deadlines |= dict.fromkeys(known, deadline)
            case Release():
                self._release(command.request_id)
            case Stop():
                if self._engine:
                    self._engine.abort(command.request_id, command.choice)
            case Decline(params):
                self.transfers.pulls.decline(handles_in(params), params.agents)
            case LoadLora():
                self._load_lora(command)
            case UnloadLora(digest):
                self._store.adapters.pop(digest, None)
            case _:
                self._deadlines[command.request_id] = self._clock() + self._lease_seconds
                try:
                    self._dispatch(command)
                except EpdError as error:
                    self._emit(Failed(command.request_id, error))
                except Exception as error:  # one request's fault should not end the others
                    logger.exception("A command failed.")
                    self._emit(Failed(command.request_id, WorkerError(repr(error))))

    def poll(self) -> bool:
        """Move tensors and watch deadlines. Returns whether anything came of it."""
        for peer in self._language.peers if self._language else ():
            if peer.lost:
                raise peer.lost
        compiled = bool(self._engine and self._engine.grammars.poll())
        return self.transfers.poll() | self._expire() | compiled

    def step(self, unlocked: Unlocked) -> bool:
        """Run one forward pass, if there is work. The encoder and the engine take turns."""
        for _ in range(len(self._steps)):
            self._steps.rotate()
            if self._steps[0](unlocked):
                return True
        return False

    def settle(self) -> list[Event]:
        """Call this after any other change. It advances the stages and returns their events."""
        events: list[Event] = []
        while True:
            while self._events:
                events += self._route(self._events.popleft())
            for stage in self._stages:
                stage.advance()
            if self._engine:
                self._engine.admit()
            if not self._events:  # otherwise something may have been freed for another stage
                return events

    def close(self) -> None:
        """Call this when no work runs any more."""
        self.transfers.close()
        if self._language:
            self._language.engine.grammars.close()
            with suppress(WorkerLost):
                self._language.engine.runner.dismiss()
            for peer in self._language.peers:
                peer.close()

    def _expire(self) -> bool:
        if (now := self._clock()) < self._next_expiry:
            return False
        self._next_expiry = now + _EXPIRY_SECONDS
        overdue = [request for request, deadline in self._deadlines.items() if deadline <= now]
        for request_id in overdue:
            error = LeaseExpired(f"A request was not renewed for {self._lease_seconds:g} s.")
            self._emit(Failed(request_id, error))
        return bool(overdue)

    def _load_lora(self, command: LoadLora) -> None:
        try:
            self._store.add(command.adapter)
            self._emit(LoraLoaded(command.request_id))
        except ModelError as error:
            self._emit(Failed(command.request_id, error))

    def _dispatch(self, command: WorkCommand) -> None:
        match command:
            case Encode() if self._encode:
                self._encode.submit(command)
            case SupplyPixels() if self._encode:
                self._encode.supply(command)
            case Encoded() if self._prefill:
                self._prefill.supply(command)
            case Reserve() if self._decode:
                self._decode.reserve(command)
            case ExportPrefix() if self._prefixes:
                self._prefixes.export(command)
            case ImportPrefix() if self._prefixes:
                self._prefixes.pull(command)
            case Generate(params=params) if params.request_type == "generation_only":
                if not self._decode:
                    raise HandoverError(f"A {self._role} worker cannot decode.")
                self._decode.submit(command)
            case Generate() if self._prefill:
                self._prefill.submit(command)
            case _:
                raise HandoverError(f"A {self._role} worker cannot {type(command).__name__}.")

    def _emit(self, event: Event) -> None:
        self._events.append(event)

    def _route(self, event: Event | Admitted | FirstTokens) -> list[Event]:
        """Give the engine's own outputs to the stages. Returns what is for the gateway."""
        match event:
            case Admitted():
                self.admissions += 1
                for stage in (self._prefill, self._decode):
                    if stage:
                        stage.on_admitted(event)
                return []
            case FirstTokens():
                if self._encode:  # it held the embeddings for this worker's own prefill
                    self._encode.release(event.request_id)
                if self._prefill:
                    self._prefill.on_first_tokens(event)
                return []
            case Failed():
                self._release(event.request_id)
        return [event]

    def _release(self, request_id: str) -> None:
        self._deadlines.pop(request_id, None)
        self.transfers.release(request_id)
        for stage in self._stages:
            stage.release(request_id)
        if self._engine:
            self._engine.abort(request_id)
