"""Weights in the order in which linear.c reads them."""

import ctypes
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.structs import Matrix, address

FUSED = {"none": 0, "gelu_tanh": 1, "quick_gelu": 2, "silu": 3, "sigmoid": 4}

_ROWS_AT_ONCE = 4096  # so that a vocabulary is never held in float32


class PackedLinear:
    def __init__(
        self,
        c: ctypes.CDLL,
        arena: Arena,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        activation: str,
        dtype: torch.dtype,
    ) -> None:
        """`weights` is one matrix, or if gated the gate's and the value's. `dtype` may be int8."""
        self._c = c
        self._outputs, self._inputs = weights[0].shape
        self._lanes: int = c.panel_width()
        depth, scales = c.panel_depth(), None
        if dtype is torch.int8:
            weights, scales = zip(*map(_quantise, weights), strict=True)
        padding = -self._inputs % c.panel_step()
        rows = self._interleave([F.pad(w.to(dtype), (0, padding)) for w in weights])
        self._panels = arena.keep(rows.unflatten(2, (-1, depth)).transpose(1, 2))
        self._scale = None if scales is None else self._interleave(scales)
        self._bias = None
        if bias is not None:
            self._bias = self._interleave(bias.float()[:, None].chunk(len(weights)))
        pointers = self._panels.data_ptr(), address(self._scale), address(self._bias)
        sizes = self._inputs, self._outputs
        self._matrix = Matrix(*pointers, *sizes, FUSED[activation], len(weights) == 2)
        self.address = ctypes.addressof(self._matrix)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"rows of {inputs} values cannot meet {self._inputs} inputs")
        y = x.new_empty(rows, self._outputs)
        pointers = self.address, address(x), address(residual), y.data_ptr()
        if self._c.linear(*pointers, rows, torch.get_num_threads()):
            raise MemoryError(f"no memory for a product of {rows} rows")
        return y

    def rows(self, indices: Tensor) -> Tensor:
        """Those rows of the weight, in float32."""
        panel, lane = indices // self._lanes, indices % self._lanes
        rows: Tensor = self._panels[panel, :, lane].flatten(1)[:, : self._inputs].float()
        return (rows if self._scale is None else rows * self._scale[panel, lane]).contiguous()

    def _interleave(self, matrices: Sequence[Tensor]) -> Tensor:
        """[panel, lane, column], padded to whole tiles, with the matrices' panels in turn."""
        padding = -self._outputs % (self._c.tile_panels() * self._lanes // len(matrices))
        panels = [F.pad(m, (0, 0, 0, padding)).unflatten(0, (-1, self._lanes)) for m in matrices]
        return torch.stack(panels, dim=1).flatten(0, 1)


def _quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """To int8, with a scale for each output: [out, in] and [out, 1]."""
    values, scales = [], []
    for rows in map(Tensor.float, weight.split(_ROWS_AT_ONCE)):
        scales.append(rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / 127)
        values.append((rows / scales[-1]).round_().to(torch.int8))
    return torch.cat(values), torch.cat(scales)
