"""Weights in the order in which linear.c reads them."""

import ctypes
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.structs import Matrix, address
from epd.kernels.ops import Routing

FUSED = {"none": 0, "gelu_tanh": 1, "quick_gelu": 2, "silu": 3, "sigmoid": 4}

VALUES_AT_ONCE = 1 << 19  # packing copies only so much of a matrix at a time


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
        count, depth = len(weights), c.panel_depth()
        panels = round_up(self._outputs, c.tile_panels() // count * self._lanes) // self._lanes
        steps = round_up(self._inputs, c.panel_step()) // depth
        # The matrices' panels alternate, and zeros pad them to whole tiles.
        self._panels = arena.zeros((panels * count, steps, self._lanes, depth), dtype)
        by_output = panels * count, self._lanes, 1
        self._scale = torch.zeros(by_output) if dtype is torch.int8 else None
        self._bias = None if bias is None else torch.zeros(by_output)
        for own, weight in enumerate(weights):
            scale = None if self._scale is None else self._scale[own::count]
            _pack(weight, self._panels[own::count], scale)
            if bias is not None and self._bias is not None:
                write_by_output(bias.chunk(count)[own][:, None], self._bias[own::count])
        self.struct = Matrix(
            weight=self._panels.data_ptr(),
            scale=address(self._scale),
            bias=address(self._bias),
            inputs=self._inputs,
            outputs=self._outputs,
            activation=FUSED[activation],
            gated=count == 2,
        )
        self.address = ctypes.addressof(self.struct)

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
        """The weight's rows at `indices`, in float32."""
        panel, lane = indices // self._lanes, indices % self._lanes
        rows: Tensor = self._panels[panel, :, lane].flatten(1)[:, : self._inputs].float()
        return (rows if self._scale is None else rows * self._scale[panel, lane]).contiguous()


class PackedExperts:
    """Each expert's two matrices, in the arrays that experts.c takes."""

    def __init__(
        self,
        mlps: Sequence[tuple[PackedLinear, PackedLinear]],
        routing: Routing,
        run: Callable[["PackedExperts", Tensor, Tensor], Tensor],
    ) -> None:
        """`run` serves a call from outside a program."""
        if not 0 < routing.top_k <= len(mlps):
            raise ValueError(f"a row cannot choose {routing.top_k} of {len(mlps)} experts")
        self.routing = routing
        self._mlps = mlps  # they own the memory that the arrays point to
        self._run = run
        self.gated = (Matrix * len(mlps))(*(gated.struct for gated, _ in mlps))
        self.down = (Matrix * len(mlps))(*(down.struct for _, down in mlps))

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        return self._run(self, x, router_logits)


def _pack(weight: Tensor, panels: Tensor, scales: Tensor | None) -> None:
    """Write `weight`, [out, in], to `panels`. With `scales`, as int8 with a scale for each row."""
    _, steps, lanes, depth = panels.shape
    at_once = round_up(VALUES_AT_ONCE // weight.shape[1] + 1, lanes)
    for first in range(0, len(weight), at_once):
        rows = weight[first : first + at_once]
        if scales is not None:
            rows = rows.float()
            scale = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / 127
            write_by_output(scale, scales[first // lanes :])
            rows = (rows / scale).round_()
        rows = rows.to(panels.dtype)
        if padding := steps * depth - rows.shape[1]:
            rows = F.pad(rows, (0, padding))
        write_by_output(rows.unflatten(1, (steps, depth)), panels[first // lanes :].transpose(1, 2))


def write_by_output(rows: Tensor, panels: Tensor) -> None:
    """Copy `rows`, [output, ...], to the start of `panels`, [panel, lane, ...]."""
    lanes = panels.shape[1]
    whole, rest = divmod(len(rows), lanes)
    panels[:whole] = rows[: whole * lanes].unflatten(0, (whole, lanes))
    if rest:
        panels[whole, :rest] = rows[whole * lanes :]


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
