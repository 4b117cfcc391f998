"""Softmax over keys that come a tile at a time. Scores are scaled for powers of two."""

import triton
import triton.language as tl

LOG2_E = 1.4426950408889634


@triton.jit
def fold(
    scores: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take `scores`, [query, key], into each query's highest score and total weight so far.

    Returns the keys' weights, the factor by which all earlier ones shrink, and the new `top` and
    `total`. A query must have met a finite score by the end of its first tile.
    """
    higher = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None])
    shrink = tl.exp2(top - higher)
    return weights, shrink[:, None], higher, total * shrink + tl.sum(weights, 1)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, plus: tl.tensor) -> tl.tensor:
    """By default float32 would be rounded to TF32."""
    return tl.dot(a.to(b.dtype), b, plus, input_precision="ieee")
