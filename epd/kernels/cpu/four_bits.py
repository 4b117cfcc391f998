"""Four-bit copies of packed matrices, for a draft model."""

from typing import TypeGuard

import torch
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.integer import IntegerLinear, Integers, check
from epd.kernels.cpu.matrix import PackedLinear
from epd.kernels.cpu.structs import address
from epd.kernels.ops import Linear


def is_unquantized(linear: Linear) -> TypeGuard[PackedLinear]:
    """Whether it has 16 bits or more."""
    if isinstance(linear, IntegerLinear):
        return bool(linear.struct.integers == Integers.SHORTS)
    return isinstance(linear, PackedLinear) and not (
        linear.struct.quantization or linear.struct.scale
    )


def can_copy(linear: Linear) -> TypeGuard[PackedLinear]:
    """Whether it has 8 bits or more, and is not in a checkpoint's own quantised format."""
    return (
        isinstance(linear, PackedLinear)
        and not linear.struct.quantization
        and linear.struct.integers != Integers.NIBBLES
    )


def copy_bytes(dense: PackedLinear) -> int:
    matrix = dense.struct
    weights = matrix.inputs * matrix.outputs * (1 + matrix.gated)
    return int(weights * Integers.NIBBLES.bytes_per_weight)


class FourBitCopy(IntegerLinear):
    def __init__(self, dense: PackedLinear, arena: Arena, gain: Tensor | None) -> None:
        """`gain` is that of the norm before the product. Larger inputs get the smaller errors."""
        c, source, squares = dense._c, dense.struct, torch.zeros(dense.struct.inputs)
        check(c.add_squares(dense.address, address(squares)))
        if gain is not None:
            squares /= gain.abs() + gain.abs().median() / 4 + 1e-30
        shape = source.inputs, source.outputs, source.activation, source.gated
        self._allocate(c, arena, shape, Integers.NIBBLES, squares)
        self._bias, self.struct.bias = dense._bias, source.bias
        check(c.round_copy(self.address, dense.address, torch.get_num_threads()))
