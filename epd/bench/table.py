"""Benchmark reports for a terminal: a row for each figure, and a column for each run."""

from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.table import Column, Table

from epd.bench.report import Report
from epd.bench.summary import Spread, Summary


def show(reports: Mapping[str, Report]) -> None:
    """The keys of `reports` are the names to show."""
    console, several = Console(markup=False, highlight=False, emoji=False), len(reports) > 1
    runs = [
        (f"{name}\n" * several + str(run.load), _figures(run.summary))
        for name, report in reports.items()
        for run in report.runs
    ]
    columns = (Column(head, justify="right", overflow="fold") for head, _ in runs)
    table = Table(Column(no_wrap=True), *columns, box=None, pad_edge=False)
    for row in runs[0][1]:
        table.add_row(row, *(figures[row] for _, figures in runs))
    console.print(table)
    for name, report in reports.items():
        console.print()
        for note in _notes(report):
            console.print(f"{name}: " * several + note, soft_wrap=True)


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1e-4 else "0"


def _figures(summary: Summary) -> dict[str, str]:
    return {
        "requests": str(summary.requests),
        "failed": str(summary.failed),
        "within the limits": str(summary.good),
        "requests/s": figure(summary.requests_per_second),
        "goodput, requests/s": figure(summary.goodput),
        "output tokens/s": figure(summary.output_tokens_per_second),
        **_spread("TTFT", summary.first_token),
        **_spread("ITL", summary.gap),
        "end to end, median, s": figure(summary.latency.median) if summary.latency else "-",
        "output tokens": f"{summary.output_tokens:,}",
        "prompt tokens cached": f"{summary.cached_tokens / max(summary.prompt_tokens, 1):.0%}",
    }


def _spread(name: str, spread: Spread | None) -> dict[str, str]:
    return {
        f"{name}, {which}, ms": figure(1000 * getattr(spread, which)) if spread else "-"
        for which in ("mean", "median", "p99", "longest")
    }


def _notes(report: Report) -> Iterator[str]:
    yield f"{report.model} at {report.url}, workload {report.workload.name}, seed {report.seed}."
    yield f"Goodput counts answers with {str(report.limits) or 'any latency: no limit was given'}."
    for run in report.runs:
        for error, count in list(run.summary.errors.items())[:3]:
            yield f"{run.load}: {count} failed: {error}."
        if short := run.summary.short:
            yield f"{run.load}: {short} ended early, so this is less work than was asked for."
        if unfinished := run.summary.unfinished_pages:
            yield f"{run.load}: {unfinished} reached --max-tokens before the end of the page."
