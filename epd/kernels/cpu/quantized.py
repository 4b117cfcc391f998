"""Quantised weights in the order in which quantized.c reads them."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.matrix import FUSED, VALUES_AT_ONCE, PackedLinear, round_up, write_by_output
from epd.kernels.cpu.structs import Matrix, Quantization, address
from epd.kernels.quantized import Quantized, Weight, same_format

_FORMATS = torch.float8_e4m3fn, torch.int8, torch.uint8  # in the order of the enums in C
_SCALE_TYPES = torch.float32, torch.float16, torch.bfloat16
_STEP = 8  # rows are padded to a multiple of so many inputs, and spans are such multiples


def can_pack(weights: Sequence[Weight]) -> bool:
    """Whether C can take `weights`, one matrix or a gate and an up, as one product."""
    first = weights[0]
    if isinstance(first, Quantized) and first.scales.shape[1] > 1 and first.group_size % _STEP:
        return False
    return all(same_format(first, weight) for weight in weights)


class QuantizedLinear(PackedLinear):
    def __init__(
        self,
        c: ctypes.CDLL,
        arena: Arena,
        weights: Sequence[Quantized],
        bias: Tensor | None,
        activation: str,
    ) -> None:
        """`weights` is one matrix, or if gated the gate's and the value's."""
        first, count, lanes = weights[0], len(weights), c.panel_width()
        self._c, (self._outputs, self._inputs) = c, first.shape
        tile = c.tile_panels(), lanes
        tiles = -(-self._outputs * count // (c.tile_panels() * lanes))
        depth, groups = round_up(self._inputs, _STEP), first.scales.shape[1]
        kind, row_bytes = _FORMATS.index(first.values.dtype), depth * first.bits // 8
        unit = torch.int16 if first.values.is_floating_point() else torch.int32  # see unpack.h
        scale_type = first.scales.dtype
        if scale_type not in _SCALE_TYPES or weights[-1].scales.dtype != scale_type:
            scale_type = torch.float32

        # The matrices' panels alternate, and zeros pad them to whole tiles.
        panels = tiles * c.tile_panels()
        self._panels = arena.zeros((panels, row_bytes // unit.itemsize, lanes), unit)
        self._scales = arena.zeros((tiles, groups, *tile), scale_type)
        self._zeros = None if first.zeros is None else arena.zeros(self._scales.shape, torch.int8)
        self._bias = None if bias is None else torch.zeros(panels, lanes, 1)
        self._order = None if first.order is None else first.order.int().contiguous()
        for own, weight in enumerate(weights):
            _pack_values(weight.values, self._panels[own::count])
            _pack_by_group(weight.scales, self._scales[:, :, own::count])
            if weight.zeros is not None and self._zeros is not None:
                _pack_by_group(weight.zeros, self._zeros[:, :, own::count])
            if bias is not None and self._bias is not None:
                write_by_output(bias.chunk(count)[own][:, None], self._bias[own::count])

        span = longest = c.longest_span(kind)
        group_size = round_up(depth, longest) if groups == 1 else first.group_size
        while group_size % span:
            span -= _STEP
        tables = (
            t if t is None else t.data_ptr() for t in (self._scales, self._zeros, self._order)
        )
        self._quantization = Quantization(
            *tables, kind, _SCALE_TYPES.index(scale_type), depth, groups, span, group_size // span,
            self._panels.nbytes // tiles,
        )  # fmt: skip
        pointers = self._panels.data_ptr(), None, address(self._bias)
        shape = self._inputs, self._outputs, FUSED[activation], count == 2
        self.struct = Matrix(*pointers, ctypes.addressof(self._quantization), None, None, *shape)
        self.address = ctypes.addressof(self.struct)


def _pack_values(values: Tensor, panels: Tensor) -> None:
    """Write `values`, a row of bytes for each output, to `panels`, [panel, unit, lane]."""
    _, units, lanes = panels.shape
    at_once = round_up(VALUES_AT_ONCE // values.shape[1] + 1, lanes)
    for first in range(0, len(values), at_once):
        rows = values[first : first + at_once].view(torch.uint8)
        padded = torch.zeros(len(rows), units, dtype=panels.dtype)
        padded.view(torch.uint8)[:, : rows.shape[1]] = rows
        write_by_output(padded, panels[first // lanes :].transpose(1, 2))


def _pack_by_group(rows: Tensor, tiles: Tensor) -> None:
    """Write `rows`, [output, group], to `tiles`, [tile, group, panel, lane]."""
    count, groups, panels, lanes = tiles.shape
    padded = tiles.new_zeros(count * panels * lanes, groups)
    padded[: len(rows)] = rows
    tiles.copy_(padded.view(count, panels, lanes, groups).permute(0, 3, 1, 2))
