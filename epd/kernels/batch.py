"""Where the rows of one forward pass sit in the paged KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.kernels.device import upload
from epd.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class SequenceSlice:
    """Consecutive tokens of one sequence. They attend to themselves and to the `start` before."""

    start: int
    length: int
    blocks: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + self.length


class PagedBatch:
    """The segments of a step, whose tokens lie one after another in the rows of its tensors."""

    def __init__(
        self,
        slices: Sequence[SequenceSlice],
        device: torch.device,
        buffers: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> None:
        """`buffers` are the three tensors below, if the caller keeps them filled itself."""
        self.slices = slices
        self._device = device
        self._tiles: dict[int, Tensor] = {}
        tables, owners, indices = buffers or (upload(each, device) for each in _layout(slices))
        self.tables = tables  # [segment, block]
        self.owners = owners  # [row]: its segment
        self.indices = indices  # [row]: its place in its sequence

    @cached_property
    def singles(self) -> int:
        """How many segments of one token lead the batch. The scheduler puts decoding first."""
        longer = (number for number, s in enumerate(self.slices) if s.length > 1)
        return next(longer, len(self.slices))

    def tiles(self, size: int) -> Tensor:
        """The segments after `singles` in pieces of up to `size` rows: [tile, (first row, count)].

        Those with the longest context come first, so that a GPU does not end on them.
        """
        if size not in self._tiles:
            tiles, row = [], self.singles
            for s in self.slices[self.singles :]:
                cuts = range(0, s.length, size)
                tiles += [(s.start + at, row + at, min(size, s.length - at)) for at in cuts]
                row += s.length
            ordered = [tile[1:] for tile in sorted(tiles, reverse=True)]
            self._tiles[size] = upload(ordered, self._device)
        return self._tiles[size]

    @cached_property
    def slots(self) -> tuple[Tensor, Tensor]:
        """The block, and the place in it, that takes each row's key and value."""
        return self.tables[self.owners, self.indices // BLOCK_SIZE], self.indices % BLOCK_SIZE


def tables_of(slices: Sequence[SequenceSlice]) -> NDArray[np.int64]:
    tables = np.zeros((len(slices), max(len(s.blocks) for s in slices)), np.int64)
    for table, piece in zip(tables, slices, strict=True):
        table[: len(piece.blocks)] = piece.blocks
    return tables


def _layout(slices: Sequence[SequenceSlice]) -> tuple[NDArray[np.int64], ...]:
    lengths = [piece.length for piece in slices]
    owners = np.repeat(np.arange(len(slices), dtype=np.int64), lengths)
    indices = np.concatenate([np.arange(s.start, s.end, dtype=np.int64) for s in slices])
    return tables_of(slices), owners, indices
