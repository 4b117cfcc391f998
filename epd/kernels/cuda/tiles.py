"""What all the kernels do with tiles, whose sides Triton wants to be powers of two."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd.kernels.device import upload

LEAST_SIDE = 16  # of a product in Triton
ROW_VALUES = 2048  # a program over narrow rows takes as many rows as have so many values


def padded(count: int) -> int:
    """The side of a tile that holds `count` values."""
    return max(1 << (count - 1).bit_length(), LEAST_SIDE)


def rows_at_once(width: int) -> int:
    return max(ROW_VALUES // padded(width), 1)


@lru_cache(maxsize=8)  # every layer of a step asks for the same few tables
def tiles_of_runs(
    lengths: tuple[int, ...], size: int, device: torch.device, first_row: int = 0
) -> Tensor:
    """Cut consecutive runs of rows into tiles of up to `size` rows. `tile_at` reads the table."""
    tiles = []
    for length in lengths:
        tiles += [(first_row, length, offset) for offset in range(0, length, size)]
        first_row += length
    return upload(tiles, device)


@triton.jit
def tile_at(tiles: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first row and the length of a tile's run, and the tile's offset in that run."""
    entry = tiles + 3 * number
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, plus: tl.tensor) -> tl.tensor:
    """`a @ b + plus`, multiplied in `b`'s dtype. By default Triton would round float32 to TF32."""
    return tl.dot(a.to(b.dtype), b, plus, input_precision="ieee")


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The reference's `ACTIVATIONS`, for float32."""
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "none", "there is no kernel for this activation")
    return x
