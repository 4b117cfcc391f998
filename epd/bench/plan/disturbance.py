"""Notice when something else has used the cores that were being measured."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

logger = logging.getLogger(__name__)

_TOLERATED = 0.1  # of the cores' time


@contextmanager
def watching_for_others(server: psutil.Process) -> Iterator[None]:
    """Warn if other programs used the cores: one delayed thread delays a whole step."""
    cores = server.cpu_affinity() if hasattr(server, "cpu_affinity") else None
    start, before = time.monotonic(), _used_by_others(cores)
    yield
    available = (time.monotonic() - start) * (len(cores or ()) or psutil.cpu_count() or 1)
    if (share := (_used_by_others(cores) - before) / available) > _TOLERATED:
        logger.warning(
            "Other work took %.0f%% of the cores, so these costs are too high. "
            "Measure again when the host is idle.",
            100 * share,
        )


def _used_by_others(cores: list[int] | None) -> float:
    """Cumulative CPU seconds of other programs, including what a hypervisor stole."""
    busy = sum(
        times.user + times.nice + times.system + getattr(times, "steal", 0)
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        if cores is None or core in cores
    )
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            busy -= sum(process.cpu_times()[:2])
    return float(busy)
