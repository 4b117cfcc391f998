"""Matrices that are rounded at load to the integer formats of spans.h."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import numpy as np
import torch
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.matrix import FUSED, VALUES_AT_ONCE, PackedLinear, round_up, write_by_output
from epd.kernels.cpu.structs import Matrix, address

_SPAN = 32  # inputs that share a scale, in bytes and in nibbles
_NO_SUCH_ROW = 2  # as in round_weights.c
_FACTOR_RANGE = 8  # how far an input's factor may be from the usual one, either way


class Integers(IntEnum):
    """As in linear.h. Shorts have 16 bits, bytes 8 and nibbles 4."""

    SHORTS = 1
    BYTES = 2
    NIBBLES = 3

    @property
    def bytes_per_weight(self) -> float:
        return 4 / (1 << self) + (self is not Integers.SHORTS) / _SPAN


class IntegerLinear(PackedLinear):
    def __init__(
        self,
        c: ctypes.CDLL,
        arena: Arena,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        activation: str,
        integers: Integers,
    ) -> None:
        """`weights` is one matrix, or if gated the gate's and the value's."""
        count, (outputs, inputs), lanes = len(weights), weights[0].shape, c.panel_width()
        at_once = round_up(VALUES_AT_ONCE // inputs + 1, lanes)
        squares = None
        if integers is not Integers.SHORTS:
            squares = torch.zeros(inputs)
            for rows in (rows for weight in weights for rows in weight.split(at_once)):
                # numpy sums in one order. torch's depends on the threads, which differ by worker.
                squares += torch.from_numpy(np.square(rows.float().numpy()).sum(axis=0))
        self._allocate(
            c, arena, (inputs, outputs, FUSED[activation], count == 2), integers, squares
        )
        for own, weight in enumerate(weights):  # their panels alternate
            for first in range(0, outputs, at_once):
                rows = weight[first : first + at_once].float().contiguous()
                panels, threads = (first // lanes * count + own, count), torch.get_num_threads()
                check(c.round_rows(self.address, address(rows), len(rows), *panels, threads))
        if bias is not None:
            self._bias = torch.zeros(len(self._panels), lanes, 1)
            for own, each in enumerate(bias.chunk(count)):
                write_by_output(each[:, None], self._bias[own::count])
            self.struct.bias = address(self._bias)

    def rows(self, indices: Tensor) -> Tensor:
        indices, rows = indices.long().contiguous(), torch.empty(len(indices), self._inputs)
        arguments = indices.data_ptr(), len(indices), rows.data_ptr(), torch.get_num_threads()
        if (status := self._c.read_rows(self.address, *arguments)) == _NO_SUCH_ROW:
            raise IndexError(f"an index is out of range for a table of {self._outputs} rows")
        check(status)
        return rows

    def _allocate(
        self,
        c: ctypes.CDLL,
        arena: Arena,
        shape: tuple[int, int, int, bool],
        integers: Integers,
        squares: Tensor | None,
    ) -> None:
        """`shape` is the struct's inputs, outputs, activation and gating. Shorts need no `squares`,
        which are the sums of each input's squared weights."""
        self._c, (self._inputs, self._outputs, _, gated), self._bias = c, shape, None
        lanes, depth = c.panel_width(), round_up(self._inputs, _SPAN)
        panels = round_up(self._outputs * (1 + gated), c.tile_panels() * lanes) // lanes
        self._panels = arena.zeros((panels, depth >> integers, lanes), torch.int32)
        self._scale = arena.zeros((panels, lanes, 1), torch.float32)
        tables: tuple[int | None, int | None] = None, None
        if squares is not None:
            self._span_scales = arena.zeros((panels, depth // _SPAN, lanes), torch.int8)
            self._factors = arena.zeros((depth,), torch.float32).fill_(1)
            self._factors[: self._inputs] = _factors(squares)
            tables = self._span_scales.data_ptr(), address(self._factors)
        pointers = self._panels.data_ptr(), address(self._scale), None, None, *tables
        self.struct = Matrix(*pointers, *shape, integers)
        self.address = ctypes.addressof(self.struct)


def check(status: int) -> None:
    if status:
        raise MemoryError("no memory for a panel of a matrix")


def _factors(squares: Tensor) -> Tensor:
    """For each input, by what it is multiplied and its weights are divided before rounding.

    Inputs with large weights would coarsen the other weights of a span, and inputs with small
    weights are often large themselves. So the inputs take over half of that difference.
    """
    sizes = (squares / squares.median().clamp(min=1e-30)).sqrt_().sqrt_()
    return sizes.clamp_(1 / _FACTOR_RANGE, _FACTOR_RANGE) * _signs(len(squares))


@cache
def _signs(count: int) -> Tensor:
    """Without these, the mean of a span's inputs would become an outlier as the span is mixed."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
