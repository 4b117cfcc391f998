"""Four-bit copies of packed matrices, for a draft model."""

import ctypes
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.matrix import PackedLinear, round_up
from epd.kernels.cpu.quantized import FORMATS, SCALE_TYPES
from epd.kernels.cpu.structs import Matrix, Quantization, address
from epd.kernels.ops import Linear

_GROUP = 32  # as in four_bits.c
_INT4, _BFLOAT16 = FORMATS.index(torch.uint8), SCALE_TYPES.index(torch.bfloat16)


def is_unquantized(linear: Linear) -> TypeGuard[PackedLinear]:
    return isinstance(linear, PackedLinear) and not (
        linear.struct.quantization or linear.struct.scale
    )


def copy_bytes(dense: PackedLinear) -> int:
    """A group takes a scale of two bytes and a zero of one, beside its values."""
    matrix = dense.struct
    return int(matrix.inputs * matrix.outputs * (1 + matrix.gated) * (1 / 2 + 3 / _GROUP))


class FourBitCopy(PackedLinear):
    def __init__(self, dense: PackedLinear, arena: Arena, gain: Tensor | None) -> None:
        """`gain` is that of the norm before the product. Larger inputs get the smaller errors."""
        c, source = dense._c, dense.struct
        shape = source.inputs, source.outputs
        self._c, self._inputs, self._outputs, self._bias = c, *shape, dense._bias
        panels, lanes, per_tile = len(dense._panels), c.panel_width(), c.tile_panels()
        depth, groups = round_up(source.inputs, _GROUP), -(-source.inputs // _GROUP)
        self._panels = arena.zeros((panels, depth // 8, lanes), torch.int32)
        self._scales = arena.zeros((panels * groups, lanes), torch.bfloat16)
        self._zeros = arena.zeros((panels * groups, lanes), torch.int8)
        self._quantization = Quantization(
            self._scales.data_ptr(), self._zeros.data_ptr(), None,
            _INT4, _BFLOAT16, depth, groups, _GROUP, 1, self._panels.nbytes // panels * per_tile,
            True,
        )  # fmt: skip
        pointers = self._panels.data_ptr(), None, source.bias, ctypes.addressof(self._quantization)
        self.struct = Matrix(*pointers, *shape, source.activation, source.gated)
        self.address = ctypes.addressof(self.struct)
        importance = torch.ones(source.inputs) if gain is None else gain.square()
        importance = F.pad(importance, (0, groups * _GROUP - source.inputs))
        c.round_to_four_bits(
            dense.address, self.address, address(importance), torch.get_num_threads()
        )
