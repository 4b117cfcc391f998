"""Share a host's cores among the workers that are busy at this moment."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_SLOTS = 16  # more busy workers than this are counted as this many


def _allowed_cpus() -> list[int]:
    """Empty on a system without affinity masks."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def usable_cores() -> int:
    """Physical cores within this process's affinity mask and its container's quota."""
    logical = os.cpu_count() or 1
    cores = min(len(_allowed_cpus()) or logical, psutil.cpu_count(logical=False) or logical)
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(min(cores, int(quota) // int(period)), 1)
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


class CoreShare:
    """A busy worker locks one byte of a file that all workers share, and counts the others' locks.

    Threads that outnumber the cores wait for each other at every barrier, and a fixed split would
    idle most cores while one stage has all the work. The kernel drops a dead worker's lock.

    With more busy workers than CPUs, the kernel would have any two of them take turns, and a stream
    would stall for half of the time. So a busy decoder locks a second byte. Other workers that are
    down to one thread keep off one CPU for each such byte, and take turns among themselves.
    """

    def __init__(
        self,
        path: Path,
        cores: int,
        ranks: int = 1,
        most: float | None = None,
        decodes: bool = False,
    ) -> None:
        """A worker's share of the cores is divided among its `ranks`. Each takes `most` at most."""
        self._file = path.open("ab", buffering=0)
        self._cores = cores
        self._ranks = ranks
        self._most = int(most or cores)
        self._decodes = decodes
        self._cpus = _allowed_cpus()
        self._spared = 0  # the CPUs that the computing thread leaves to decoders
        self._slots = range(min(cores, _SLOTS))
        self._decoder_slots = range(_SLOTS, _SLOTS + len(self._slots))
        self._slot: int | None = None
        self._decoder_slot: int | None = None

    def take(self) -> None:
        """Count as busy, and give the calling thread its share of torch threads."""
        if self._slot is None:
            self._slot = self._lock_one(self._slots)
        if self._decodes and self._decoder_slot is None:
            self._decoder_slot = self._lock_one(self._decoder_slots)
        share = self._cores // (self._locked_by_others(self._slots) + 1)
        if not self._decodes:  # before any new thread starts, since that inherits the affinity
            self._spare(self._locked_by_others(self._decoder_slots) if share <= 1 else 0)
        threads = max(min(share // self._ranks, self._most), 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def leave(self) -> None:
        for slot in (self._slot, self._decoder_slot):
            if slot is not None:
                self._lock(slot, os.F_ULOCK)
        self._slot = self._decoder_slot = None

    def _spare(self, decoders: int) -> None:
        """Where decoders alone fill the CPUs, none can have one to itself."""
        spared = decoders if decoders < len(self._cpus) else 0
        if spared != self._spared:
            self._spared = spared
            with suppress(OSError):  # the container has lost those CPUs since
                os.sched_setaffinity(0, self._cpus[spared:])

    def _lock_one(self, slots: range) -> int | None:
        return next((slot for slot in slots if self._lock(slot, os.F_TLOCK)), None)

    def _locked_by_others(self, slots: range) -> int:
        return sum(not self._lock(slot, os.F_TEST) for slot in slots)

    def _lock(self, slot: int, command: int) -> bool:
        self._file.seek(slot)
        try:
            os.lockf(self._file.fileno(), command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True
