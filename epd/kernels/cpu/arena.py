"""Memory in huge pages. A step reads all weights and KV, and would miss the TLB on small pages."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # pages that are never written take no memory
_ALIGNMENT = 64


def huge_pages(nbytes: int) -> Tensor:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # this system has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """No memory is handed out twice, so it is still as the system zeroed it."""
        nbytes = math.prod(shape) * dtype.itemsize
        size = nbytes + -nbytes % _ALIGNMENT
        if size > len(self._free):
            self._free = huge_pages(max(size, _CHUNK_BYTES))
        own, self._free = self._free[:nbytes], self._free[size:]
        return own.view(dtype).view(shape)
