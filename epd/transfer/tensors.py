"""Tensors as regions. The rest of the package needs no torch, so the gateway can use it."""

import torch
from torch import Tensor

from epd.params.handles import Extent
from epd.transfer.extents import pair, total
from epd.transfer.region import Bytes, HostRegion, LocalRegion, Place


def region_of(blocks: Tensor) -> LocalRegion:
    """`blocks` is contiguous, and its first axis counts them."""
    data, block_bytes = blocks.view(-1).view(torch.uint8), blocks.nbytes // len(blocks)
    if blocks.is_cuda:
        return _GpuRegion(data, block_bytes)
    return HostRegion(data.numpy(), block_bytes)


class _GpuRegion(LocalRegion):
    def __init__(self, data: Tensor, block_bytes: int) -> None:
        index = data.device.index or 0
        super().__init__(Place(data.data_ptr(), data.nbytes, block_bytes, "VRAM", index))
        self._data = data

    def copy_out(self, extents: list[Extent], target: Bytes) -> None:
        for start, to, length in pair(extents, [(0, total(extents))]):
            torch.from_numpy(target[to : to + length]).copy_(self._data[start : start + length])

    def copy_in(self, source: Bytes, wanted: list[Extent], targets: list[Extent]) -> None:
        for start, to, length in pair(wanted, targets):
            self._data[to : to + length].copy_(torch.tensor(source[start : start + length]))

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._data.device).synchronize()
