"""Read unsigned values of four or eight bits that are packed into int32 words, low bits first."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.errors import ModelError
from epd.kernels.quantized import unpack_nibbles
from epd.layers.weights import Weights


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def bits_of(module: Weights, name: str, axis: int, count: int, allowed: set[int]) -> int:
    """The width of the `count` values that the tensor packs along `axis`."""
    shape = module.shape(name)
    for bits in sorted(allowed):
        if len(shape) == 2 and shape[axis] == words_for(count, bits):
            return bits
    raise ModelError(
        f"{module.source}: {module.prefix}{name} has shape {shape}, which does not pack {count} "
        f"values of {' or '.join(map(str, sorted(allowed)))} bits, as the config implies."
    )


def as_bytes(words: Tensor) -> Tensor:
    """[row, word] as [row, byte]. A contiguous tensor is not copied."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, a byte each."""
    packed = as_bytes(words)
    return (unpack_nibbles(packed) if bits == 4 else packed)[:, :count]


def transpose_nibbles(packed: Tensor) -> Tensor:
    """A matrix of four-bit values, [rows, columns / 2], as [columns, rows / 2].

    This moves whole bytes, which is several times faster than unpacking and packing again.
    """
    if len(packed) % 2:
        packed = F.pad(packed, (0, 0, 0, 1))
    even, odd = packed[0::2], packed[1::2]
    low, high = even & 15 | odd << 4, even >> 4 | odd & 0xF0
    return torch.stack([low.T.contiguous(), high.T.contiguous()], dim=1).flatten(0, 1)


def packed_values(words: Tensor, bits: int, inputs: int) -> Tensor:
    """Rows of words as `Quantized.values`."""
    return signed_if_bytes(as_bytes(words)[:, : -(-inputs * bits // 8)], bits)


def signed_if_bytes(unsigned: Tensor, bits: int) -> Tensor:
    """Eight bits are held as int8. Values and zeros both lose 128, so their difference stays."""
    return unsigned if bits == 4 else (unsigned ^ 128).view(torch.int8)
