"""Seeded inputs for a trial, and how far two results lie apart."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from epd.kernels.quantized import Quantized, Weight

FP8 = torch.float8_e4m3fn

# The largest `error_of` that rounding explains. A wrong kernel is off by about 1.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.01, torch.bfloat16: 0.06}
BYTE_TOLERANCE = 0.15  # for a kernel that rounds an operand to FP8 or int8
NIBBLE_TOLERANCE = 0.4  # for one that rounds weights to other four-bit levels than the reference

_CPU_SIDE = 256


class Inputs:
    """Two of these give the same values, which `dtype` holds exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # A GPU's kernel is compiled for its shapes. A CPU's is not, so small shapes test it too.
        self.is_small = device.type == "cpu"
        self.long = 70 if self.is_small else 300  # rows that span several tiles of any kernel
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._empty(shape).normal_(0, scale, generator=self._generator).to(self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self._empty(shape).uniform_(low, high, generator=self._generator).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return self._empty(shape, torch.int16).random_(low, high, generator=self._generator)

    def ranking(self, rows: int, count: int) -> Tensor:
        """Each row has the numbers below `count` in an order of its own."""
        return self._empty((rows, count)).uniform_(generator=self._generator).argsort()

    def side(self, size: int) -> int:
        """A matrix's side in a trial. A shortened side keeps its remainder to any tile."""
        return min(size, _CPU_SIDE + size % _CPU_SIDE) if self.is_small else size

    def like(self, weight: Weight) -> Weight:
        """A matrix of the same format, whose product with normal values has a variance near 1."""
        outputs, inputs = map(self.side, weight.shape)
        if not isinstance(weight, Quantized):
            return self.normal(outputs, inputs, scale=inputs**-0.5)
        kind = weight.values.dtype
        if kind is FP8:
            values, spread, centre = self.normal(outputs, inputs, scale=50), 50, 0
        elif kind is torch.int8:
            values, spread, centre = self.integers(-127, 128, outputs, inputs), 73, 0
        else:
            values, spread, centre = self.integers(0, 256, outputs, -(-inputs // 2)), 5, 8
        size = inputs if weight.scales.shape[1] == 1 else min(weight.group_size, inputs)
        groups = outputs, -(-inputs // size)
        scales = self.uniform(0.5, 1.5, *groups).float() / (spread * math.sqrt(inputs))
        zeros = order = None
        if weight.zeros is not None:
            zeros = self.integers(centre - 2, centre + 3, *groups).to(weight.zeros.dtype)
        if weight.order is not None:  # the same for a gate and its up, or they would not be fused
            order = Inputs(self.device, self.dtype).ranking(1, inputs)[0]
        scales = scales.to(weight.scales.dtype)
        return Quantized(values.to(kind), scales, inputs, size, zeros, order)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def error_of(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference of one value, as a share of the largest value in its row.

    A row of small values is measured against the whole tensor instead, since its terms may have
    cancelled. A NaN or another shape is an infinite error.
    """
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return math.inf
    errors = []
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = got.float(), wanted.float()
        typical = wanted.square().mean().sqrt().clamp(min=1e-30)
        scale = wanted.abs().amax(dim=-1, keepdim=True).maximum(typical)
        errors.append(float(((got - wanted).abs() / scale).nan_to_num(math.inf, math.inf).max()))
    return max(errors)
