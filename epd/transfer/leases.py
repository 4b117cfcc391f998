"""The keys that say which exported memory is still held."""

import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np


@dataclass(slots=True)
class Lease:
    slot: int
    key: int
    holder: Hashable  # a request's id, or the export that is still copying into the memory
    on_end: Callable[[], None]


class LeaseTable:
    """A consumer reads a lease's slot after the payload. If the key is there, the data is good."""

    def __init__(self, slots: int = 1 << 15) -> None:
        self.keys = np.zeros(slots, np.int64)
        self._free = list(range(slots))
        self._leases: dict[int, Lease] = {}  # by key
        self._keys_by_holder: dict[Hashable, set[int]] = {}

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def room(self) -> int:
        return len(self._free)

    def address(self, slot: int) -> int:
        return int(self.keys.ctypes.data) + slot * self.keys.itemsize

    def grant(self, holder: Hashable, on_end: Callable[[], None]) -> Lease:
        """There must be `room`."""
        lease = Lease(self._free.pop(), 1 + secrets.randbits(52), holder, on_end)
        self.keys[lease.slot] = lease.key
        self._leases[lease.key] = lease
        self._keys_by_holder.setdefault(holder, set()).add(lease.key)
        return lease

    def reassign(self, holder: Hashable, successor: Hashable) -> None:
        for key in self._keys_by_holder.pop(holder, ()):
            self._leases[key].holder = successor
            self._keys_by_holder.setdefault(successor, set()).add(key)

    def end(self, key: int) -> None:
        if lease := self._leases.pop(key, None):
            self.keys[lease.slot] = 0  # before the memory can be used again
            self._free.append(lease.slot)
            (siblings := self._keys_by_holder[lease.holder]).remove(key)
            if not siblings:
                del self._keys_by_holder[lease.holder]
            lease.on_end()

    def end_all(self, holder: Hashable | None = None) -> None:
        """End the leases of `holder`, or everyone's."""
        for key in list(self._leases if holder is None else self._keys_by_holder.get(holder, ())):
            self.end(key)
