"""Where recent requests spent their time."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from epd.stages.messages import Timed

_KEPT = 1024


@dataclass(frozen=True, slots=True)
class TraceSpan:
    """Times are in milliseconds since the request arrived."""

    name: str
    worker: str
    start_ms: float
    end_ms: float
    transport: str | None
    bytes: int | None


class Traces:
    def __init__(self) -> None:
        self._traces: OrderedDict[str, tuple[float, list[TraceSpan]]] = OrderedDict()

    def begin(self, request_id: str, arrival: float) -> None:
        self._traces[request_id] = arrival, []
        if len(self._traces) > _KEPT:
            self._traces.popitem(last=False)

    def record(self, request_id: str, worker: str, timed: Timed) -> None:
        if request_id in self._traces:
            arrival, spans = self._traces[request_id]
            start, end = (
                round((moment - arrival) * 1000, 3) for moment in (timed.start, timed.end)
            )
            spans.append(TraceSpan(timed.name, worker, start, end, timed.transport, timed.nbytes))

    def record_preprocess(self, request_id: str, start: float) -> None:
        self.record(request_id, "gateway", Timed(request_id, "preprocess", start, time.time()))

    def spans(self, request_id: str) -> list[TraceSpan] | None:
        if request_id not in self._traces:
            return None
        return sorted(self._traces[request_id][1], key=lambda span: span.start_ms)
