"""Which of a decoder's matrices `--quantization int4` rounds to four bits."""

import re

from epd.kernels.reference import ExpertWeights, Kernels
from epd.kernels.rounding import in_four_bits
from epd.layers.matrix import Matrix

# A router or a shared expert's gate has few weights, and an error in it changes the whole layer.
_ROUTERS = "mlp.gate", "router.proj", "shared_expert_gate"
_NARROW = 2048  # a decoder of less width loses too much if all of its matrices have four bits


def takes_four_bits(kernels: Kernels, matrix: Matrix, is_gated: bool, layers: int) -> bool:
    """For the matrix of one product. Its parts take one format, so that it stays one product."""
    if not kernels.int4 or any(part.module.endswith(_ROUTERS) for part in matrix.parts):
        return False
    width = max(min(part.module_shape) for part in matrix.parts)
    return bears_four_bits(matrix.parts[0].module, is_gated, width, layers)


def bears_four_bits(name: str, is_gated: bool, width: int, layers: int) -> bool:
    """Whether the matrix `name`, in a decoder of `width` and `layers`, keeps enough quality.

    A narrow decoder has four bits only in its MLPs' gate and up projections, which cost the least
    error for their size. Those of the last fifth of its layers cost the most among them.
    """
    if width >= _NARROW:
        return True
    layer = re.search(r"layers\.(\d+)\.", name)
    return is_gated and not (layer and int(layer[1]) >= layers - layers // 5)


def expert_in_four_bits(expert: ExpertWeights) -> ExpertWeights:
    return ExpertWeights(*map(in_four_bits, (expert.gate, expert.up, expert.down)))
