"""The engine: it owns a worker's requests, and runs them in continuously batched steps.

It is not thread-safe. The worker calls it under a lock, which `step` lets go of while the model
runs. `step` is one turn of the loop; the methods after it are its parts, in order.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from epd.engine.batch import InflightBatch, ScheduledBatch, accepted
from epd.engine.cache.manager import HeldState
from epd.engine.outputs import Admitted, FirstTokens, Output
from epd.engine.request import PENDING_TOKEN, Request, Sequence, Status
from epd.engine.runner import Runner
from epd.engine.sampling.grammar_compiler import GrammarCompiler
from epd.engine.sampling.sampler import Sampled
from epd.engine.sampling.state import SamplingState
from epd.engine.scheduler import Chunk, Scheduler
from epd.engine.speculation.speculator import Speculator
from epd.engine.stats import EngineStats, end_phase
from epd.engine.work import Work, decoder_work
from epd.errors import EpdError, OutOfMemory, Preempted, RequestError, WorkerLost
from epd.kernels.device import guarded, upload
from epd.protocol.lora import Adapter, held
from epd.protocol.messages import Failed, Job, Token

# Gives a context in which the worker's lock is not held. A failure within it becomes an EpdError.
Unlocked = Callable[[Work], AbstractContextManager[Any]]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        grammars: GrammarCompiler,
        embeddings: Tensor | None,
        runs_ahead: bool = False,
        adapters: Mapping[str, Adapter] | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """`embeddings` is the table whose rows `supply_embeddings` names.

        `runs_ahead` is for a GPU: each step is then launched before the last one's tokens are read.
        `adapters` has the worker's LoRA adapters by their digest, and may change between calls.
        """
        self.cache = scheduler.cache
        self.runner = runner
        self.grammars = grammars
        self.stats = EngineStats()
        self.outputs: deque[Output] = deque()  # for the caller to take, after each call
        self._scheduler = scheduler
        self._embeddings = embeddings
        self._emit = self.outputs.append
        self._runs_ahead = runs_ahead
        self._adapters = {} if adapters is None else adapters
        self.speculator = speculator
        self._requests: dict[str, Request] = {}
        self._states: dict[Sequence, SamplingState] = {}
        self._inflight: InflightBatch | None = None  # launched, and its tokens not read yet

    @property
    def requests(self) -> Collection[str]:
        return self._requests

    @property
    def admitted(self) -> int:
        """How many sequences hold blocks."""
        return sum(bool(sequence.tables) for sequence in self._states)

    @property
    def is_crowded(self) -> bool:
        return self.cache.is_crowded(self._scheduler.max_step_tokens)

    def add(
        self,
        request_id: str,
        job: Job,
        position_ids: NDArray[np.int64] | None = None,
        position_delta: int = 0,
        remote_prefill: bool = False,
    ) -> None:
        """Queue a request, which `Admitted` answers. The positions are for a model with MRoPE."""
        request = Request(request_id, job, remote_prefill)
        request.lora = held(self._adapters, job.prompt.lora)
        request.position_ids, request.position_delta = position_ids, position_delta
        if self.runner.decoder.config.bidirectional and not remote_prefill:
            request.bidirectional = tuple(span for item in job.prompt.items for span in item.spans)
        self._scheduler.check_fits(request)
        self._requests[request_id] = request
        [sequence], grammar = request.sequences, None
        if job.sampling.grammar:
            request.status = Status.WAITING_FOR_GRAMMAR
            grammar = self.grammars.compile(request_id, job.sampling.grammar, job.generated)
        else:
            self._scheduler.add(sequence)
        self._states[sequence] = SamplingState(job, grammar, self.runner.decoder.kernels.device)

    def supply_embeddings(
        self, request_id: str, rows: Mapping[int, int], first_missing: int | None
    ) -> None:
        """Let an admitted prompt run up to its placeholder `first_missing`, or else to its end.

        `rows` maps each newly ready placeholder's index in the prompt to its row of `embeddings`.
        """
        request = self._requests[request_id]
        request.embedding_rows.update(rows)
        request.first_missing = first_missing
        if request.status is Status.WAITING_FOR_EMBEDDINGS:
            request.status = Status.PREFILLING

    def export_state(self, request_id: str) -> HeldState:
        """After `FirstTokens`: the blocks that hold the prompt's state."""
        return self.cache.hold_state(self._requests[request_id].sequences[0])

    def import_state(self, request_id: str) -> HeldState:
        """After `Admitted`, with `remote_prefill`: the blocks to fill before `start_decoding`."""
        return self.cache.hold_state(self._requests[request_id].sequences[0], uncached=True)

    def start_decoding(
        self, request_id: str, first_tokens: Mapping[int, int], position_delta: int | None = None
    ) -> None:
        """Go on from a prompt whose state is complete. `first_tokens` is by choice."""
        request = self._requests[request_id]
        [parent] = request.sequences
        self.cache.commit(parent, parent.computed, len(parent.tokens))
        parent.computed, parent.choices = len(parent.tokens), tuple(first_tokens)
        request.status, request.sequences = Status.DECODING, self._scheduler.fork(parent)
        if position_delta is not None:
            request.position_delta = position_delta
        # Only the wait for blocks counts as decode's queue time, and not the earlier stages' work.
        waited = request.admitted_at - request.queued_at if request.remote_prefill else 0.0
        request.queued_at = time.time() - waited
        for child in request.sequences[1:]:
            self._states[child] = self._states[parent].copy()
        for sequence, token in zip(request.sequences, first_tokens.values(), strict=True):
            sequence.tokens.append(token)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """End one choice, or the whole request. Blocks in use return when their step has ended."""
        if not (request := self._requests.get(request_id)):
            return
        for sequence in [s for s in request.sequences if choice is None or s.choices == (choice,)]:
            request.sequences.remove(sequence)
            self._scheduler.remove(sequence)
            del self._states[sequence]
        if not request.sequences:
            self._end_phase(request, Status.FINISHED)
            self.grammars.cancel(request_id)
            del self._requests[request_id]

    def admit(self) -> None:
        """Give blocks to waiting requests. Call this after anything that may have freed some."""
        for request_id, error in self.grammars.take_finished():
            if error:
                self._fail(request_id, error)
            else:
                request = self._requests[request_id]
                request.status = Status.WAITING
                self._scheduler.add(request.sequences[0])
        for sequence in self._scheduler.admit():
            request = sequence.request
            request.admitted_at = time.time()
            if request.remote_prefill:
                request.status = Status.WAITING_FOR_KV
            elif request.job.prompt.items:
                request.status = Status.WAITING_FOR_EMBEDDINGS
            else:
                request.status = Status.PREFILLING
            self._emit(Admitted(request.id, sequence.cached))

    def step(self, unlocked: Unlocked) -> bool:
        """Schedule, run the model, sample, and hand out the tokens. Returns whether any ran."""
        self._draft(unlocked)
        start, previous, batch = time.monotonic(), self._inflight, self._schedule()
        if not (timed := previous or batch):
            return False
        work = decoder_work(chunk for each in (previous, batch) if each for chunk in each.chunks)
        speculator = None if self._runs_ahead or not _only_decode(timed.chunks) else self.speculator
        try:
            with unlocked(work):
                launched = self._launch(batch) if batch else None
                finished = previous if self._runs_ahead else launched
                results = finished.wait() if finished else {}
                if speculator:
                    speculator.review(timed.chunks, results)
        except WorkerLost:
            raise
        except EpdError as error:
            self._roll_back(batch, error)
            return True
        self.stats.count_time(timed.chunks, seconds := time.monotonic() - start)
        for chunk in finished.chunks if finished else ():
            self._update(chunk, results.get(chunk.sequence))
        if self._runs_ahead:
            self._inflight = launched
            if launched and not self._waits_for_tokens(launched.chunks):
                for chunk in launched.chunks:
                    self._await_token(chunk)
        elif speculator:
            speculator.count(timed.chunks, seconds)
        return True

    def _draft(self, unlocked: Unlocked) -> None:
        """Give the decoding sequences drafts. A draft model that fails costs only its drafts."""
        if not self.speculator:
            return
        states = {sequence: self._states[sequence] for sequence in self._scheduler.decoding()}
        if not (rooms := self._scheduler.reserve(self.speculator.propose(states))):
            return
        start = time.monotonic()
        try:
            with unlocked(decoder_work(rooms)._replace(kind="draft")):
                self.speculator.improve(rooms, len(states))
        except WorkerLost:
            raise
        except EpdError:
            pass  # `unlocked` has logged it
        for room in rooms:
            self._scheduler.finish(room, kept=0)
        self.stats.counts["decode"].busy_seconds += time.monotonic() - start

    def _schedule(self) -> ScheduledBatch | None:
        if self._inflight and self._scheduler.must_preempt():
            return None  # the step in flight must end first
        output = self._scheduler.schedule()
        batch = None
        if output.chunks:
            self.stats.count_step(chunk.sequence for chunk in output.chunks)
            uses_mrope = self.runner.decoder.config.uses_mrope
            batch = ScheduledBatch.of(output.chunks, self._states, self._inflight, uses_mrope)
        for sequence in output.preempted:
            self._fail(sequence.request.id, Preempted("The KV pool was full."))
        return batch

    def _launch(self, batch: ScheduledBatch) -> InflightBatch:
        """The slow part. It changes only the batch's own blocks and sampling states."""
        kernels = self.runner.decoder.kernels
        with guarded(kernels.device):
            embeddings = None
            if batch.embedding_rows and self._embeddings is not None:
                embeddings = self._embeddings[upload(batch.embedding_rows, kernels.device)]
            sampled = batch.previous.output.tokens if batch.previous else None
            step = batch.step_with(self.runner.decoder.lora)
            return batch.sample(self.runner.lead(step, embeddings, sampled), kernels.draw)

    def _update(self, chunk: Chunk, result: list[Sampled] | RequestError | None) -> None:
        sequence, request = chunk.sequence, chunk.sequence.request
        if isinstance(result, list) and sequence.is_running and request.status is Status.DECODING:
            self._extend(chunk, result)
            return
        self._scheduler.finish(chunk)
        if not (result and sequence.is_running):  # in mid-prompt, or aborted while the step ran
            return
        if isinstance(result, RequestError):
            self._fail(request.id, result)
        else:
            tokens = (
                _token(sequence, *each) for each in zip(sequence.choices, result, strict=True)
            )
            request.embedding_rows = {}
            self._end_phase(request, Status.PREFILLED)
            self._emit(FirstTokens(request.id, tuple(tokens), sequence.cached))

    def _extend(self, chunk: Chunk, result: list[Sampled]) -> None:
        """Append the sampled tokens, up to the first that differs from its draft."""
        sequence, [choice] = chunk.sequence, chunk.sequence.choices
        if sequence.tokens[-1] == PENDING_TOKEN:
            sequence.tokens.pop()
        tokens = []
        for sampled in accepted(result, chunk.drafts):
            tokens.append(_token(sequence, choice, sampled))
            sequence.tokens.append(sampled.token)
            if tokens[-1].finish:
                break
        self._scheduler.finish(chunk, kept=chunk.length - len(chunk.drafts) + len(tokens) - 1)
        self.stats.count_drafts(len(chunk.drafts), accepted=len(tokens) - 1)
        if tokens[-1].finish:
            self.abort(sequence.request.id, choice)
        for token in tokens:
            self._emit(token)

    def _waits_for_tokens(self, chunks: list[Chunk]) -> bool:
        """Whether the next step is scheduled only after this one, since drafts need its tokens."""
        if not (self.speculator and _only_decode(chunks)):
            return False
        has_drafts = any(chunk.drafts for chunk in chunks)
        return has_drafts or self.speculator.is_worth_waiting([c.sequence for c in chunks])

    def _await_token(self, chunk: Chunk) -> None:
        """Let the next step be scheduled before this chunk's token has left the device.

        If the token turns out to end the answer, one row of the next step is wasted.
        """
        sequence, request = chunk.sequence, chunk.sequence.request
        yields_one = chunk.samples and not chunk.drafts and request.status is Status.DECODING
        if yields_one and sequence.tokens_left > 1:
            sequence.tokens.append(PENDING_TOKEN)

    def _roll_back(self, batch: ScheduledBatch | None, error: EpdError) -> None:
        """Undo a failed step, and fail its requests.

        Lack of memory fails only the request with the most rows, and the others run again.
        """
        chunks = batch.chunks if batch else []
        if self._inflight and not batch:
            chunks, self._inflight = self._inflight.chunks, None
        guilty = chunks
        if batch and isinstance(error, OutOfMemory):
            guilty = [max(chunks, key=lambda c: (c.length, c.sequence.request.job.priority))]
        spoiled = [chunk for chunk in chunks if not self._scheduler.finish(chunk, kept=0)]
        for chunk in guilty:
            self._fail(chunk.sequence.request.id, error)
        for chunk in spoiled:
            self._fail(chunk.sequence.request.id, Preempted("A failed step spoiled its state."))

    def _fail(self, request_id: str, error: EpdError) -> None:
        if request_id in self._requests:
            self.abort(request_id)
            self._emit(Failed(request_id, error))

    def _end_phase(self, request: Request, status: Status) -> None:
        if span := end_phase(request):
            self._emit(span)
        request.status = status


def _only_decode(chunks: list[Chunk]) -> bool:
    """Whether each chunk is one token of an answer, with any drafts."""
    return all(
        chunk.samples
        and chunk.length == 1 + len(chunk.drafts)
        and chunk.start >= len(chunk.sequence.request.job.prompt.token_ids)
        for chunk in chunks
    )


def _token(sequence: Sequence, choice: int, sampled: Sampled) -> Token:
    request = sequence.request
    finish = request.job.sampling.finish(sampled.token, sequence.generated + 1)
    return Token(request.id, choice, sampled.token, finish, sampled.logprobs)
