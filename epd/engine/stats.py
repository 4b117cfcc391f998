"""Count an engine's work for the metrics, and time each request's prefill and decode."""

import time
from collections.abc import Iterable
from typing import Literal

from epd.engine.request import Request, Sequence, Status
from epd.protocol.messages import SpanEvent, StageCounts

Phase = Literal["prefill", "decode"]


class EngineStats:
    def __init__(self) -> None:
        self.counts: dict[Phase, StageCounts] = {"prefill": StageCounts(), "decode": StageCounts()}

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


def end_phase(request: Request) -> SpanEvent | None:
    """The span of the prefill or decode that ends now, if any step of it has run."""
    start, request.started_at = request.started_at, None
    return SpanEvent(request.id, _phase_of(request), start, time.time()) if start else None


def _phase_of(request: Request) -> Phase:
    return "prefill" if request.status is Status.PREFILLING else "decode"
