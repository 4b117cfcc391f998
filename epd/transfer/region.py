"""Memory that tensors are pulled from and into."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from epd.protocol.handles import Extent, Memory, Piece
from epd.transfer.extents import merged, pair, total

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class MemoryDescriptor:
    """Where a region lies, in the terms that NIXL registers it in."""

    address: int
    nbytes: int
    block_bytes: int
    memory: Memory = "DRAM"
    device_index: int = 0
    agent: str | None = None  # the NIXL agent that has the memory; None for this process's
    staged: bool = False  # NIXL could not register it, so its bytes pass through host memory


class Region(ABC):
    """Contiguous memory of equal blocks."""

    def __init__(self, descriptor: MemoryDescriptor) -> None:
        self.descriptor = descriptor

    def extents(self, blocks: Iterable[int]) -> list[Extent]:
        size = self.descriptor.block_bytes
        return merged((block * size, size) for block in blocks)

    def piece(self, extents: Iterable[Extent], own_agent: str) -> Piece:
        descriptor = self.descriptor
        addresses = tuple((descriptor.address + start, length) for start, length in extents)
        return Piece(
            descriptor.agent or own_agent, descriptor.memory, descriptor.device_index, addresses
        )

    @abstractmethod
    def copy_out(self, extents: list[Extent], target: Bytes) -> None: ...


class LocalRegion(Region):
    @abstractmethod
    def copy_in(self, source: Bytes, wanted: list[Extent], targets: list[Extent]) -> None: ...


class HostRegion(LocalRegion):
    def __init__(self, data: Bytes, block_bytes: int = 1) -> None:
        super().__init__(MemoryDescriptor(data.ctypes.data, data.nbytes, block_bytes))
        self.data = data

    def copy_out(self, extents: list[Extent], target: Bytes) -> None:
        for start, to, length in pair(extents, [(0, total(extents))]):
            target[to : to + length] = self.data[start : start + length]

    def copy_in(self, source: Bytes, wanted: list[Extent], targets: list[Extent]) -> None:
        for start, to, length in pair(wanted, targets):
            self.data[to : to + length] = source[start : start + length]
