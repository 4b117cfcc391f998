"""Round a 16-bit matrix to four bits at load. No calibration data is needed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.quantized import Quantized, Weight, pack_nibbles

GROUP_SIZE = 32
_VALUES_AT_ONCE = 1 << 18


def in_four_bits(weight: Weight) -> Weight:
    """A checkpoint's own quantised weights stay as they are."""
    return to_four_bits(weight) if isinstance(weight, Tensor) else weight


def to_four_bits(weight: Tensor) -> Quantized:
    """`weight`, [out, in], with a scale and a zero point for each `GROUP_SIZE` inputs of a row."""
    inputs = weight.shape[1]
    pieces = [_round_rows(rows) for rows in weight.split(max(_VALUES_AT_ONCE // inputs, 1))]
    values, scales, zeros = map(torch.cat, zip(*pieces, strict=True))
    return Quantized(values, scales, inputs, min(GROUP_SIZE, inputs), zeros)


def _round_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    inputs = rows.shape[1]
    groups = F.pad(rows.float(), (0, -inputs % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-30).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    levels = (groups / scales + zeros).round().clamp(0, 15).to(torch.uint8)
    values = pack_nibbles(levels.flatten(1)[:, :inputs])
    return values, scales[:, :, 0], zeros[:, :, 0].to(torch.uint8)
