"""Benchmark reports as one picture: throughput and latency against load."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from epd.bench.records import check_writable
from epd.bench.report import Report
from epd.bench.summary import Spread, Summary
from epd.errors import ConfigError

_SUFFIXES = (".png", ".svg", ".pdf")
_STYLES = ("o-", "s--", "^:")


def _times(spread: Spread | None) -> dict[str, float]:
    return {n: getattr(spread, n) if spread else math.nan for n in ("median", "p99", "longest")}


_PANELS: dict[str, Callable[[Summary], dict[str, float]]] = {
    "requests per second": lambda s: {"goodput": s.goodput, "all": s.requests_per_second},
    "output tokens per second": lambda s: {"all": s.output_tokens_per_second},
    "time to first token (TTFT), seconds": lambda s: _times(s.first_token),
    "inter-token latency (ITL), seconds": lambda s: _times(s.gap),
}


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--plot: {path} must end in one of {', '.join(_SUFFIXES)}.")
    check_writable(path)


def plot(reports: Mapping[str, Report], path: Path) -> None:
    """The keys of `reports` are the names to show. Each report gets a colour."""
    from matplotlib.figure import Figure  # imported late, since it takes a second

    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, (title, lines_of) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for colour, (name, report) in enumerate(reports.items()):
            loads = [str(run.load) for run in report.runs]
            points = [lines_of(run.summary) for run in report.runs]
            for line, style in zip(points[0], _STYLES, strict=False):
                label = f"{name}: {line}" if len(reports) > 1 else line
                axes.plot(loads, [p[line] for p in points], style, color=f"C{colour}", label=label)
        axes.set_title(title)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    subjects = dict.fromkeys(f"{r.model}, {r.workload.name}" for r in reports.values())
    figure.suptitle("; ".join(subjects), parse_math=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
