"""A product that LoRA adapters may add to. The base keeps its format, whatever that is."""

import torch
from torch import Tensor

from epd.kernels import ops
from epd.kernels.lora_slots import NO_SLOT, LoraSlots, LoraTarget
from epd.kernels.ops import Linear, Value
from epd.kernels.program import Program
from epd.kernels.reference import Activation, Kernels
from epd.layers.matrix import Matrix


def adapted_product(
    kernels: Kernels,
    lora: LoraSlots,
    x: Value,
    slots: Value,
    matrix: Matrix,
    activation: Activation,
    up: Matrix | None,
    four_bits: bool = False,
) -> tuple[ops.Product, ops.Lora]:
    """As `linear`. The adapters' terms come before the activation, so the second step has that."""
    whole = matrix if up is None else Matrix.fuse(matrix, up)
    parts = [part.weight for part in whole.parts]
    if four_bits:
        base = kernels.four_bit_linear(parts, whole.bias, "none", False)
    else:
        base = kernels.fused_linear(parts, whole.bias)
    targets = [
        LoraTarget(part.module, part.module_shape, part.rows, part.columns, len(part.weight))
        for part in whole.parts
    ]
    weights, y, out = lora.allocate(targets, x.width), Value(whole.outputs), Value(matrix.outputs)
    return (
        ops.Product((x,), (y,), base),
        ops.Lora((x, y, slots), (out,), weights, activation, gated=up is not None),
    )


def adapted_linear(
    kernels: Kernels, lora: LoraSlots, matrix: Matrix, activation: Activation, up: Matrix | None
) -> Linear:
    """For a tower, which runs with the adapter of `lora.active`."""
    x_value, slots = Value(matrix.inputs), Value(1)
    base, term = adapted_product(kernels, lora, x_value, slots, matrix, activation, up)
    program = Program(kernels, [base, term], term.outputs)
    is_plain = activation == "none" and up is None

    def project(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if is_plain and lora.active == NO_SLOT:
            return base.linear(x, residual)
        tensors = {x_value: x, slots: x.new_full((len(x), 1), lora.active, dtype=torch.float32)}
        program(tensors, {})
        y = tensors[term.outputs[0]]
        return y if residual is None else y.add_(residual)

    return project
