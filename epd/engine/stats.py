"""Count an engine's work for the metrics, and time each request's prefill and decode."""

import time
from collections.abc import Collection, Iterable
from statistics import median
from typing import Literal

from epd.engine.request import Request, Sequence, Status
from epd.engine.scheduler import Chunk
from epd.protocol.messages import SpanEvent, StageCounts

Phase = Literal["prefill", "decode"]

_TIMED_STEPS = 16  # a single step's time says little, since a GPU's steps overlap


class EngineStats:
    def __init__(self) -> None:
        self.counts: dict[Phase, StageCounts] = {"prefill": StageCounts(), "decode": StageCounts()}
        self.fastest_decode_step: float | None = None  # the lowest median of consecutive steps
        self._decode_steps: list[float] = []
        self._prefilled_tokens = 0

    @property
    def prefill_token_seconds(self) -> float | None:
        tokens = self._prefilled_tokens
        return self.counts["prefill"].busy_seconds / tokens if tokens else None

    def count_step(self, sequences: Iterable[Sequence]) -> None:
        phases = set()
        for sequence in sequences:
            request = sequence.request
            phases.add(phase := _phase_of(request))
            counts = self.counts[phase]
            counts.batched += 1
            if request.started_at is None:
                request.started_at, prompt = time.time(), len(request.job.prompt.token_ids)
                counts.started += 1
                counts.queue_seconds += request.started_at - request.queued_at
                counts.cache_queries += prompt
                counts.cache_hits += min(sequence.cached, prompt)
        for phase in phases:
            self.counts[phase].batches += 1

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self.counts["decode"].drafted += drafted
        self.counts["decode"].accepted += accepted

    def count_time(self, chunks: Collection[Chunk], seconds: float) -> None:
        """Prefill and decode share a step's time by their numbers of tokens."""
        tokens = sum(chunk.length for chunk in chunks)
        prompts = sum(c.length for c in chunks if _phase_of(c.sequence.request) == "prefill")
        self._prefilled_tokens += prompts
        self.counts["prefill"].busy_seconds += seconds * prompts / tokens
        self.counts["decode"].busy_seconds += seconds * (tokens - prompts) / tokens
        if not prompts:
            self._decode_steps.append(seconds)
        if len(self._decode_steps) == _TIMED_STEPS:
            step, self._decode_steps = median(self._decode_steps), []
            self.fastest_decode_step = min(self.fastest_decode_step or step, step)


def end_phase(request: Request) -> SpanEvent | None:
    """The span of the prefill or decode that ends now, if any step of it has run."""
    start, request.started_at = request.started_at, None
    return SpanEvent(request.id, _phase_of(request), start, time.time()) if start else None


def _phase_of(request: Request) -> Phase:
    return "prefill" if request.status is Status.PREFILLING else "decode"
