"""What a benchmark found, as `epd bench --output` saves it."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field

from epd.bench.client import Result
from epd.bench.load import Load
from epd.bench.records import Document, Record
from epd.bench.summary import Limits, Summary, summarise
from epd.bench.workloads import Workload


class Row(Record):
    """One request. Times are in seconds, and `start` counts from the start of the run."""

    kind: str
    start: float
    first_token: float | None
    longest_gap: float | None
    latency: float
    prompt_tokens: int
    output_tokens: int
    error: str | None


class Run(Record):
    load: Load
    summary: Summary
    requests: tuple[Row, ...]

    @classmethod
    def of(cls, load: Load, results: Sequence[Result], limits: Limits) -> Self:
        zero = min(result.start for result in results)
        rows = tuple(
            Row(
                kind=result.kind,
                start=result.start - zero,
                first_token=None if result.error else result.first_token,
                longest_gap=max(result.gaps, default=None),
                latency=result.end - result.start,
                prompt_tokens=result.prompt_tokens,
                output_tokens=result.output_tokens,
                error=result.error,
            )
            for result in results
        )
        return cls(load=load, summary=summarise(results, limits), requests=rows)


class Report(Document):
    FORMAT = "epd-bench"
    VERSION = 1

    url: str
    model: str
    workload: Workload
    seed: int
    extra_body: dict[str, Any] = Field(default_factory=dict)
    limits: Limits
    runs: Annotated[tuple[Run, ...], Field(min_length=1)]
