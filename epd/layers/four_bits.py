"""Which of a decoder's matrices `--quantization int4` rounds to four bits."""

from epd.kernels.reference import ExpertWeights, Kernels
from epd.kernels.rounding import in_four_bits
from epd.layers.matrix import Matrix
from epd.layers.sensitivity import bears_four_bits

# A router or a shared expert's gate has few weights, and an error in it changes the whole layer.
_ROUTERS = "mlp.gate", "router.proj", "shared_expert_gate"


def takes_four_bits(kernels: Kernels, matrix: Matrix, is_gated: bool, layers: int) -> bool:
    """For the matrix of one product. Its parts take one format, so that it stays one product."""
    if not kernels.int4 or any(part.module.endswith(_ROUTERS) for part in matrix.parts):
        return False
    width = max(min(part.module_shape) for part in matrix.parts)
    return bears_four_bits(matrix.parts[0].module, is_gated, width, layers)


def expert_in_four_bits(expert: ExpertWeights) -> ExpertWeights:
    return ExpertWeights(*map(in_four_bits, (expert.gate, expert.up, expert.down)))
