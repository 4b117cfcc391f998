"""Registered host memory for pixels on their way, lent out in slots of any size."""

from bisect import insort

import numpy as np

from epd.protocol.handles import Extent
from epd.transfer.region import HostRegion

_ALIGNMENT = 64


class BufferPool:
    """The lowest gap that fits is taken, so pages that are never needed are never touched."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.region = HostRegion(np.empty(nbytes, np.uint8))
        self._taken: list[Extent] = []

    def allocate(self, nbytes: int) -> Extent | None:
        start = 0
        for taken, length in self._taken:
            if start + nbytes <= taken:
                break
            start = taken + length + -length % _ALIGNMENT
        if start + nbytes > self.nbytes:
            return None
        insort(self._taken, slot := (start, nbytes))
        return slot

    def free(self, slot: Extent) -> None:
        self._taken.remove(slot)
