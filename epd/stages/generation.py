"""The sequences of a worker's engine, and its steps. Prefill and decode both work through this."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from epd.engine.engine import Engine, InflightBatch
from epd.engine.sampling.grammar import GrammarMatcher
from epd.engine.scheduler import Chunk
from epd.engine.sequence import AWAITED, Sequence
from epd.errors import EpdError, HandoverError, OutOfMemory, Preempted, RequestError
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.messages import Emit, Failed, Job, StageCounts, Timed, Token
from epd.protocol.prompt import BLOCK_SIZE
from epd.protocol.sampling import Logprobs
from epd.stages.stage import Work

Phase = Literal["prefill", "decode"]


@dataclass(slots=True)
class _Request:
    sequences: list[Sequence]
    since: float = field(default_factory=time.time)  # when it began to wait for its phase
    phase: Phase | None = None
    start: float | None = None  # of the phase's first step
    on_prefilled: Callable[[list[Token]], None] | None = None


class Generation:
    def __init__(self, engine: Engine, emit: Emit) -> None:
        self.pool = engine.scheduler.pool
        self.counts: dict[Phase, StageCounts] = {"prefill": StageCounts(), "decode": StageCounts()}
        self._capacity = self.pool.size * BLOCK_SIZE
        self._engine = engine
        self._scheduler = engine.scheduler
        self._emit = emit
        self._requests: dict[str, _Request] = {}
        self._flight: InflightBatch | None = None  # launched, and its tokens not taken yet

    @property
    def requests(self) -> Collection[str]:
        return self._requests

    def add(self, request_id: str, job: Job) -> Sequence:
        """Queue a sequence. It has been admitted once it has blocks."""
        tokens = [*job.prompt.token_ids, *job.generated]
        sequence = Sequence(
            request_id, job.prompt, job.sampling, job.priority, tokens, job.choices, job.pinned
        )
        if (longest := len(job.prompt.token_ids) + job.sampling.max_tokens - 1) > self._capacity:
            raise RequestError(
                f"The request may need {longest:,} tokens of KV, and the pool holds "
                f"{self._capacity:,}. Lower max_tokens."
            )
        if job.sampling.grammar:
            sequence.guide = GrammarMatcher(self._engine.vocabulary, job.sampling.grammar)
        self._requests[request_id] = _Request([sequence])
        self._scheduler.add(sequence)
        return sequence

    def position(self, sequence: Sequence, params: DisaggregatedParams) -> None:
        """Take over the MRoPE data. Decode runs no token of the prompt, so the delta is enough."""
        ids, mrope = params.mrope_position_ids, self._engine.runner.decoder.config.mrope_axes
        if ids is None:
            if mrope and sequence.prompt.items:
                raise HandoverError(
                    "This model needs mrope_position_ids and mrope_position_deltas for a prompt "
                    "with images or video, and the params have neither."
                )
            return
        if not mrope:
            raise HandoverError("The params have MRoPE positions, which this model does not use.")
        sequence.position_delta = params.mrope_position_deltas or 0
        if params.request_type != "generation_only":
            sequence.position_ids = np.array(ids, np.int64).T

    def prefill(self, sequence: Sequence, on_prefilled: Callable[[list[Token]], None]) -> None:
        """`on_prefilled` gets each choice's first token, and calls `decode` or `release`."""
        request = self._requests[sequence.id]
        request.phase, request.on_prefilled = "prefill", on_prefilled
        sequence.runnable = True

    def decode(self, sequence: Sequence, first_tokens: list[Token], waited: float = 0.0) -> None:
        """Go on from a sequence whose tokens are all computed, here or by another worker.

        It has `waited` so long for its blocks. The earlier stages' time is no wait in this queue.
        """
        going = [token for token in first_tokens if not token.finish]
        if not going:
            self.release(sequence.id)
            return
        self._scheduler.mark_computed(sequence, len(sequence.tokens))
        sequence.choices, sequence.runnable = tuple(token.choice for token in going), True
        request = self._requests[sequence.id]
        request.phase, request.sequences = "decode", self._scheduler.branch(sequence)
        request.since = time.time() - waited
        for branch, token in zip(request.sequences, going, strict=True):
            branch.tokens.append(token.token)

    def stop(self, request_id: str, choice: int) -> None:
        if request := self._requests.get(request_id):
            for sequence in [s for s in request.sequences if s.choices == (choice,)]:
                request.sequences.remove(sequence)
                self._scheduler.remove(sequence)
            if not request.sequences:
                self.release(request_id)

    def advance(self) -> None:
        self._scheduler.admit()

    def release(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            self._end_phase(request_id, request)
            for sequence in request.sequences:
                self._scheduler.remove(sequence)

    def next_work(self) -> Work[InflightBatch | None] | None:
        """An engine that runs ahead launches a step, and then takes the tokens of the last."""
        flight = self._flight
        if chunks := [] if flight and self._scheduler.must_preempt() else self._schedule():
            launch = partial(self._engine.launch, self._engine.plan(chunks, flight))
            return Work(launch, self._commit, partial(self._fail, chunks))
        return Work(partial(_wait, flight), self._commit, self._fail_flight) if flight else None

    def _schedule(self) -> list[Chunk]:
        step = self._scheduler.schedule()
        for sequence in step.preempted:
            self._emit(Failed(sequence.id, Preempted("The KV pool was full.")))
        self._count([chunk.sequence for chunk in step.chunks])
        return step.chunks

    def _count(self, sequences: list[Sequence]) -> None:
        phases = set()
        for sequence in sequences:
            request = self._requests[sequence.id]
            counts = self.counts[phase := request.phase or "decode"]
            phases.add(phase)
            counts.batched += 1
            if request.start is None:
                request.start = time.time()
                counts.started += 1
                counts.queue_seconds += request.start - request.since
                counts.cache_queries += len(sequence.prompt.token_ids)
                counts.cache_hits += min(sequence.cached, len(sequence.prompt.token_ids))
        for phase in phases:
            self.counts[phase].batches += 1

    def _end_phase(self, request_id: str, request: _Request) -> None:
        if request.phase and request.start:
            self._emit(Timed(request_id, request.phase, request.start, time.time()))
        request.phase = request.start = None

    def _commit(self, launched: InflightBatch | None) -> None:
        ended = launched
        if self._engine.runs_ahead:
            ended, self._flight = self._flight, launched
        if ended:
            self._land(ended)
        for chunk in self._flight.chunks if self._flight else ():
            self._look_past(chunk)

    def _look_past(self, chunk: Chunk) -> None:
        """Let the next step be planned as if this one had ended.

        If its token turns out to end the answer, one row of the next step is wasted.
        """
        if (sequence := chunk.sequence).runnable:
            sequence.computed = chunk.end
            decoding = chunk.samples and self._requests[sequence.id].phase == "decode"
            if decoding and sequence.generated + 1 < sequence.sampling.max_tokens:
                sequence.tokens.append(AWAITED)

    def _land(self, flight: InflightBatch) -> None:
        for chunk in flight.chunks:
            self._scheduler.finish(chunk)
        for sequence, picks in flight.wait().items():  # it has ended, so this returns at once
            if not sequence.runnable:  # released while the step ran
                continue
            if isinstance(picks, EpdError):
                self._emit(Failed(sequence.id, picks))
            else:
                self._take(sequence, picks)

    def _take(self, sequence: Sequence, picks: list[tuple[int, Logprobs | None]]) -> None:
        if sequence.tokens[-1] == AWAITED:
            sequence.tokens.pop()
        request, count = self._requests[sequence.id], sequence.generated + 1
        tokens = [
            Token(sequence.id, choice, token, sequence.sampling.finish(token, count), logprobs)
            for choice, (token, logprobs) in zip(sequence.choices, picks, strict=True)
        ]
        if request.phase == "prefill" and request.on_prefilled:
            self._end_phase(sequence.id, request)
            request.on_prefilled(tokens)
            return
        [token] = tokens
        sequence.tokens.append(token.token)
        if token.finish:
            self.stop(sequence.id, token.choice)
        self._emit(token)

    def _fail(self, chunks: list[Chunk], error: EpdError) -> None:
        """Lack of memory ends only the request with the most rows. The others are run again."""
        for chunk in chunks:
            self._scheduler.finish(chunk, computed=False)
        if isinstance(error, OutOfMemory):
            chunks = [max(chunks, key=lambda chunk: (chunk.length, chunk.sequence.rank))]
        for chunk in chunks:
            self._emit(Failed(chunk.sequence.id, error))

    def _fail_flight(self, error: EpdError) -> None:
        flight, self._flight = self._flight, None
        for chunk in flight.chunks if flight else ():
            self._fail([chunk], error)


def _wait(flight: InflightBatch) -> None:
    flight.wait()
