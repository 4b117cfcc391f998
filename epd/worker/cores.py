"""Share a host's cores among the workers that are busy at this moment."""

import os
from pathlib import Path

import psutil
import torch

_SLOTS = 16  # more busy workers than this are counted as this many


def usable_cores() -> int:
    """Physical cores within this process's affinity mask and its container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(min(cores, int(quota) // int(period)), 1)
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


class CoreShare:
    """A busy worker locks one byte of a file that all workers share, and counts the others' locks.

    Threads that outnumber the cores wait for each other at every barrier, and a fixed split would
    idle most cores while one stage has all the work. The kernel drops a dead worker's lock.
    """

    def __init__(self, path: Path, cores: int, ranks: int = 1, most: float | None = None) -> None:
        """A worker's share of the cores is divided among its `ranks`. Each takes `most` at most."""
        self._file = path.open("ab", buffering=0)
        self._cores = cores
        self._ranks = ranks
        self._most = int(most or cores)
        self._slots = range(min(cores, _SLOTS))
        self._slot: int | None = None

    def take(self) -> None:
        """Count as busy, and give the calling thread its share of torch threads."""
        if self._slot is None:
            self._slot = next((slot for slot in self._slots if self._lock(slot, os.F_TLOCK)), None)
        others = sum(not self._lock(slot, os.F_TEST) for slot in self._slots)
        threads = max(min(self._cores // (others + 1) // self._ranks, self._most), 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def leave(self) -> None:
        if self._slot is not None:
            self._lock(self._slot, os.F_ULOCK)
            self._slot = None

    def _lock(self, slot: int, command: int) -> bool:
        self._file.seek(slot)
        try:
            os.lockf(self._file.fileno(), command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True
