"""A decoder with four-bit copies of another's matrices. It shares everything else."""

from copy import copy
from dataclasses import replace

from torch import Tensor

from epd.kernels import ops
from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.four_bits import FourBitCopy, can_copy, copy_bytes, is_unquantized
from epd.kernels.program import Program
from epd.layers.decoder import Decoder


def draft_bytes(decoder: Decoder) -> int | None:
    """None if a copy cannot draft for this decoder, or would not be much faster.

    With experts, each draft that a step verifies reads more of the weights. Quantised weights are
    nearly as small as the copy's already.
    """
    source = decoder.program.source
    linears = [decoder.head, *(op.linear for op in source if isinstance(op, ops.Product))]
    dense = [linear for linear in linears if is_unquantized(linear)]
    has_experts = any(isinstance(op, ops.Experts) for op in source)
    is_quantized = len(dense) < len(linears)
    if has_experts or is_quantized or decoder.ranks.size > 1:
        return None
    return sum(map(copy_bytes, dense))


def head_bytes(decoder: Decoder) -> int:
    return copy_bytes(decoder.head) if can_copy(decoder.head) else 0


def draft_head(decoder: Decoder, gain: Tensor) -> ops.Linear:
    """A copy of the head, if it can have one. `gain` is that of the norm before it."""
    head = decoder.head
    return FourBitCopy(head, Arena(), gain) if can_copy(head) else head


class DraftCopy:
    def __init__(self, decoder: Decoder) -> None:
        """Of a decoder that has `draft_bytes`. The copy gives the logits of every row."""
        arena, program = Arena(), decoder.program
        norms = (op for op in program.source if isinstance(op, ops.Norm))
        gains = {op.outputs[0]: op.gain for op in norms if len(op.gain) == op.inputs[0].width}
        rounded = [
            replace(op, linear=FourBitCopy(op.linear, arena, gains.get(op.inputs[0])))
            if isinstance(op, ops.Product) and is_unquantized(op.linear)
            else op
            for op in program.source
        ]
        self.nbytes = draft_bytes(decoder) or 0
        self.decoder = copy(decoder)
        self.decoder.program = Program(decoder.kernels, rounded, program.results)
        self.decoder.recorder = None
        self.decoder.head = draft_head(decoder, decoder.final_gain)
