"""The keys that say which exported memory is still held."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Lease:
    slot: int
    key: int
    holder: str
    on_end: Callable[[], None]


class LeaseTable:
    """A consumer reads a lease's slot after the payload. A key still there vouches for it."""

    def __init__(self, slots: int = 1 << 15) -> None:
        self.keys = np.zeros(slots, np.int64)
        self._free = list(range(slots))
        self._leases: dict[int, Lease] = {}  # by key

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def room(self) -> int:
        return len(self._free)

    def address(self, slot: int) -> int:
        return int(self.keys.ctypes.data) + slot * self.keys.itemsize

    def grant(self, holder: str, on_end: Callable[[], None]) -> Lease:
        """There must be `room`."""
        lease = Lease(self._free.pop(), 1 + secrets.randbits(52), holder, on_end)
        self.keys[lease.slot] = lease.key
        self._leases[lease.key] = lease
        return lease

    def end(self, key: int) -> None:
        if lease := self._leases.pop(key, None):
            self.keys[lease.slot] = 0  # before the memory can be used again
            self._free.append(lease.slot)
            lease.on_end()

    def end_all(self, holder: str | None = None) -> None:
        """Those of `holder`, or everyone's."""
        for key in [key for key, lease in self._leases.items() if holder in (None, lease.holder)]:
            self.end(key)
