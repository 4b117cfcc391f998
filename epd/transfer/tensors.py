"""Tensors as regions. The rest of the package needs no torch, so the gateway can use it."""

import torch
from torch import Tensor

from epd.kernels.device import finish
from epd.protocol.handles import Extent
from epd.transfer.extents import pair, total, windows
from epd.transfer.region import Bytes, HostRegion, LocalRegion, MemoryDescriptor

_WINDOW_BYTES = 16 << 20  # of pinned memory, which torch never gives back


def region_of(blocks: Tensor) -> LocalRegion:
    """`blocks` is contiguous, and its first axis counts them."""
    if blocks.is_cuda:
        return GpuRegion(blocks)
    return HostRegion(_bytes(blocks).numpy(), blocks.nbytes // len(blocks))


class GpuRegion(LocalRegion):
    """Copies use a CUDA stream of their own, as NIXL's reads do, so they never wait for a step.

    The streams need no synchronising: a step holds its memory until the GPU has finished it.
    """

    def __init__(self, blocks: Tensor, window_bytes: int = _WINDOW_BYTES) -> None:
        # The device index is this process's own. It is registered with the memory and travels in
        # handles, so a peer that numbers its GPUs differently still names the same registration.
        index, block_bytes = blocks.device.index or 0, blocks.nbytes // len(blocks)
        super().__init__(
            MemoryDescriptor(blocks.data_ptr(), blocks.nbytes, block_bytes, "VRAM", index)
        )
        self._data = _bytes(blocks)
        self._window_bytes = window_bytes
        self._stream = torch.cuda.Stream(blocks.device) if blocks.is_cuda else None

    def copy_out(self, extents: list[Extent], target: Bytes) -> None:
        window = self._window()
        with torch.cuda.stream(self._stream):
            for copies in windows(pair(extents, [(0, total(extents))]), len(window)):
                for start, at, _, length in copies:
                    window[at : at + length].copy_(self._data[start : start + length], True)
                finish(self._data.device)
                for _, at, to, length in copies:
                    target[to : to + length] = window.numpy()[at : at + length]

    def copy_in(self, source: Bytes, wanted: list[Extent], targets: list[Extent]) -> None:
        window = self._window()
        with torch.cuda.stream(self._stream):
            for copies in windows(pair(wanted, targets), len(window)):
                for start, at, to, length in copies:
                    window.numpy()[at : at + length] = source[start : start + length]
                    self._data[to : to + length].copy_(window[at : at + length], True)
                finish(self._data.device)

    def _window(self) -> Tensor:
        return torch.empty(self._window_bytes, dtype=torch.uint8, pin_memory=self._data.is_cuda)


def _bytes(blocks: Tensor) -> Tensor:
    return blocks.view(-1).view(torch.uint8)
