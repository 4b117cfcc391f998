"""Matrix products through the CPU libraries inside torch, on weights packed at load."""

import torch
from torch import Tensor

from epd.kernels.ops import Linear
from epd.kernels.quantized import Quantized, Weight
from epd.kernels.reference import ACTIVATIONS, Activation, Kernels, Lookup, with_residual

_POST_OPS = {"none": ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
_TYPICAL_ROWS = 256  # oneDNN tunes a weight's layout for this many rows; other counts work too


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is several times slower."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


def cpu_has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


class _Packed(Kernels):
    def tied(self, table: Tensor) -> tuple[Lookup, Linear]:
        """These libraries cannot read a row back from packed weights, so there are two copies."""
        return self.lookup(table), self.linear(table)


class OneDnnKernels(_Packed):
    """float32, or bfloat16 on a CPU that has it. The activation is fused into the product."""

    name = "oneDNN"

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if isinstance(weight, Quantized):
            return self.quantized_linear(weight, bias, activation)
        weight = weight.to(self.dtype).contiguous()
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        bias = None if bias is None else self.place(bias)
        fused: Activation = activation if activation in _POST_OPS else "none"
        post_op, algorithm = _POST_OPS[fused]
        activate = ACTIVATIONS["none" if fused == activation else activation]
        pointwise = torch.ops.mkldnn._linear_pointwise.default
        return with_residual(lambda x: activate(pointwise(x, packed, bias, post_op, [], algorithm)))


class FbgemmKernels(_Packed):
    """16-bit weights with float32 arithmetic, for x86 CPUs that have no 16-bit arithmetic."""

    name = "fbgemm"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.compute = torch.float32

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if isinstance(weight, Quantized):
            return self.quantized_linear(weight, bias, activation)
        bias = None if bias is None else self.place(bias)
        packed = torch.ops.quantized.linear_prepack_fp16(
            self.place(weight.to(self.dtype)).contiguous(), bias
        )
        project = torch.ops.quantized.linear_dynamic_fp16.default
        activate = ACTIVATIONS[activation]
        return with_residual(lambda x: activate(project(x, packed)))
