"""Softmax over keys that come a tile at a time. Scores are scaled for powers of two."""

import triton
import triton.language as tl

LOG2_E = 1.4426950408889634

# A query's highest score before it has seen a key. It is finite because a window may hide a whole
# tile from a query, and -inf less -inf would be NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def fold(
    scores: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take `scores`, [query, key], into each query's highest score and total weight so far.

    Returns the keys' weights, the factor by which all earlier weights shrink, and the new `top`
    and `total`.
    """
    higher = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None])
    shrink = tl.exp2(top - higher)
    return weights, shrink[:, None], higher, total * shrink + tl.sum(weights, 1)
