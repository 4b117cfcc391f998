"""Which of a decoder's matrices `--quantization int4` rounds to four bits."""

import re

from epd.kernels.reference import ExpertWeights, Kernels
from epd.kernels.rounding import in_four_bits
from epd.layers.matrix import Matrix

# A router or a shared expert's gate has few weights, and an error in it changes the whole layer.
_ROUTERS = "mlp.gate", "router.proj", "shared_expert_gate"
_NARROW = 2048  # a decoder of less width loses too much if all of its matrices have four bits


def takes_four_bits(kernels: Kernels, matrix: Matrix, is_gated: bool, layers: int) -> bool:
    """For the matrix of one product. Its parts take one format, so that it stays one product.

    Where the other matrices get eight bits, a narrow decoder has four only in its MLPs' gate and
    up projections, which cost the least error for their size. Those of the last fifth of its
    `layers` cost the most among them, and get eight too.
    """
    if not kernels.int4 or any(part.module.endswith(_ROUTERS) for part in matrix.parts):
        return False
    is_narrow = all(min(part.module_shape) < _NARROW for part in matrix.parts)
    if not (is_narrow and kernels.rounds_inputs):
        return True
    layer = re.search(r"layers\.(\d+)\.", matrix.parts[0].module)
    return is_gated and not (layer and int(layer[1]) >= layers - layers // 5)


def expert_in_four_bits(expert: ExpertWeights) -> ExpertWeights:
    return ExpertWeights(*map(in_four_bits, (expert.gate, expert.up, expert.down)))
