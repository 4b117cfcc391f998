"""The one place where a model's matrices become products."""

from epd.kernels.ops import Linear
from epd.kernels.reference import Activation, Kernels
from epd.layers.lora import adapted_linear
from epd.layers.matrix import Matrix


def linear(
    kernels: Kernels,
    matrix: Matrix,
    activation: Activation = "none",
    up: Matrix | None = None,
    four_bits: bool = False,
) -> Linear:
    """`activation(x @ matrix.T + bias)`. With `up`, that gates the product of `x` and `up`."""
    if kernels.tower_lora:
        return adapted_linear(kernels, kernels.tower_lora, matrix, activation, up)
    if four_bits:
        whole = matrix if up is None else Matrix.fuse(matrix, up)
        weights = [part.weight for part in whole.parts]
        return kernels.four_bit_linear(weights, whole.bias, activation, up is not None)
    if up is not None:
        bias = Matrix.fuse(matrix, up).bias
        return kernels.gated_linear(matrix.weight, up.weight, bias, activation)
    return kernels.fused_linear([part.weight for part in matrix.parts], matrix.bias, activation)
