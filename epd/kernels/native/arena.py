"""Memory for weights, in huge pages. A step reads them all, and so misses on every small page."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # what is never written costs nothing
_ALIGNMENT = 64


class Arena:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, _CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # this system has none
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        own, self._free = self._free[: tensor.nbytes], self._free[size:]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)
