"""The stages of one worker, wired together. Single-threaded: `Worker` adds the lock and loops."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from epd.engine.engine import Engine
from epd.errors import EpdError, HandoverError, LeaseExpired, WorkerError, WorkerLost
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
    Failed,
    Generate,
    Load,
    Order,
    Release,
    Renew,
    Reserve,
    Stop,
    SupplyPixels,
)
from epd.stages.decode import DecodeStage
from epd.stages.encode import EncodeStage
from epd.stages.encoder_cache import EncoderCache
from epd.stages.generation import Generation
from epd.stages.kv_exchange import KvExchange
from epd.stages.pixel_inbox import PixelInbox
from epd.stages.prefill import PrefillStage
from epd.stages.stage import Stage, Work
from epd.transfer.peer import PeerRegion
from epd.transfer.transfers import Transfers

logger = logging.getLogger(__name__)

_EXPIRY_SECONDS = 0.1  # how often deadlines are looked through


@dataclass(frozen=True, slots=True)
class Vision:
    tower: VisionTower
    kernels: Kernels
    inbox: PixelInbox
    max_batch_tokens: int


@dataclass(frozen=True, slots=True)
class Language:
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
        vision: Vision | None,
        cache: EncoderCache | None,
        language: Language | None,
    ) -> None:
        self.transfers = transfers
        self._role = role
        self._lease_seconds = lease_seconds
        self._clock = clock
        self._deadlines: dict[str, float] = {}  # of every request that may hold something
        self._next_expiry = 0.0
        self._events: list[Event] = []
        self._cache = cache
        self._vision = vision
        self._language = language

        emit = self._events.append
        self._encode = self._prefill = self._decode = self._generation = None
        if vision and cache:
            self._encode = EncodeStage(
                vision.tower, cache, vision.inbox, transfers, emit, vision.max_batch_tokens
            )
        if language:
            self._generation = generation = Generation(language.engine, emit)
            if cache:
                self._prefill = PrefillStage(
                    generation, cache, language.exchange, transfers, emit, self._on_prefilled
                )
            if "D" in role:
                self._decode = DecodeStage(generation, language.exchange, emit)
        stages = self._encode, self._generation, self._prefill, self._decode
        self._stages: list[Stage] = [stage for stage in stages if stage]
        self._computers = deque(stage for stage in (self._encode, self._generation) if stage)

    def pace_with(self, pace: Callable[[], None]) -> None:
        """A tile takes a second on a CPU, so the tower calls `pace` within each layer."""
        if self._vision:
            self._vision.kernels.pace = pace

    def load(self) -> Load:
        load = Load(
            running=len({request for stage in self._stages for request in stage.requests}),
            leases=len(self.transfers.leases),
        )
        if self._generation:
            load = replace(load, kv_blocks_held=self._generation.pool.held)
        if self._cache:
            load = replace(
                load,
                encoder_cache_bytes=self._cache.used_bytes,
                encoder_cache_bytes_held=self._cache.held_bytes,
            )
        return load

    def counts(self) -> Counts:
        stages = {"encode": copy(self._encode.counts)} if self._encode else {}
        usage, pulls = None, self.transfers.pulls
        if generation := self._generation:
            usage = generation.pool.held / generation.pool.size
            own = {
                name: c for name, c in generation.counts.items() if name[0].upper() in self._role
            }
            stages |= {name: copy(counts) for name, counts in own.items()}
        fallbacks = dict(self.transfers.exports.fallbacks)
        return Counts(stages, dict(pulls.bytes), dict(pulls.seconds), fallbacks, usage)

    def handle(self, command: Command) -> None:
        match command:
            case Renew():
                deadline = self._clock() + (command.seconds or self._lease_seconds)
                known = self._deadlines.keys() & command.request_ids
                self._deadlines |= dict.fromkeys(known, deadline)
            case Release():
                self._release(command.request_id)
            case Stop():
                if self._generation:
                    self._generation.stop(command.request_id, command.choice)
            case Decline(params):
                self.transfers.pulls.decline(handles_in(params), params.agents)
            case _:
                self._deadlines[command.request_id] = self._clock() + self._lease_seconds
                try:
                    self._dispatch(command)
                except EpdError as error:
                    self._events.append(Failed(command.request_id, error))
                except Exception as error:  # one request's fault should not end the others
                    logger.exception("A command failed.")
                    self._events.append(Failed(command.request_id, WorkerError(repr(error))))

    def poll(self) -> bool:
        """Move tensors and watch deadlines. Returns whether anything came of it."""
        for peer in self._language.peers if self._language else ():
            if peer.lost:
                raise peer.lost
        return self.transfers.poll() | self._expire()

    def next_work(self) -> Work[Any] | None:
        """The encoder and the engine take turns."""
        for _ in range(len(self._computers)):
            self._computers.rotate()
            if work := self._computers[0].next_work():
                return work
        return None

    def settle(self) -> list[Event]:
        """Call this after any other change. It advances the stages and returns what they said."""
        events: list[Event] = []
        while True:
            while self._events:
                events.append(event := self._events.pop(0))
                if isinstance(event, Failed):
                    self._release(event.request_id)
            for stage in self._stages:
                stage.advance()
            if not self._events:  # otherwise something may have been freed for another stage
                return events

    def close(self) -> None:
        """Call this when no work runs any more."""
        self.transfers.close()
        if self._language:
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
            self._events.append(Failed(request_id, error))
        return bool(overdue)

    def _dispatch(self, command: Order) -> None:
        match command:
            case Encode() if self._encode:
                self._encode.submit(command)
            case SupplyPixels() if self._encode:
                self._encode.supply(command)
            case Encoded() if self._prefill:
                self._prefill.supply(command)
            case Reserve() if self._decode:
                self._decode.reserve(command)
            case Generate(params=params) if params.request_type == "generation_only":
                if not self._decode:
                    raise HandoverError(f"A {self._role} worker cannot decode.")
                self._decode.submit(command)
            case Generate() if self._prefill:
                self._prefill.submit(command)
            case _:
                raise HandoverError(f"A {self._role} worker cannot {type(command).__name__}.")

    def _on_prefilled(self, request_id: str) -> None:
        if self._encode:
            self._encode.release(request_id)

    def _release(self, request_id: str) -> None:
        self._deadlines.pop(request_id, None)
        self.transfers.release(request_id)
        for stage in self._stages:
            stage.release(request_id)
