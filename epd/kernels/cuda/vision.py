"""Attention within runs of rows of any lengths, for the vision towers."""

import triton
import triton.language as tl

from epd.kernels.cuda.softmax import NO_SCORE, fold
from epd.kernels.cuda.tiles import product, tile_at


@triton.jit
def _columns(
    rows: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of COUNT values of each row from FIRST on, and which of them exist."""
    dims = FIRST + tl.arange(0, COUNT)
    return rows[:, None] + dims[None, :], real[:, None] & (dims < DIM)[None, :]


@triton.jit
def _load(
    rows: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    addresses, exist = _columns(rows, real, FIRST, COUNT, DIM)
    return tl.load(addresses, exist, 0.0)


@triton.jit
def attend_runs(
    qkv: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is [tile, head].

    A product's sides are powers of two, so a head is cut into BODY and TAIL values. Heads of 72 and
    80 then cost 64 + 16, and not 128.
    """
    first_row, length, offset = tile_at(tiles, tl.program_id(0))
    head, places = tl.program_id(1), offset.to(tl.int64) + tl.arange(0, QUERIES)
    run = qkv + (first_row * 3 * HEADS + head) * DIM
    real = places < length
    queries = _load(run + places * (3 * HEADS * DIM), real, 0, BODY, DIM)
    result = tl.zeros([QUERIES, BODY], tl.float32)
    if TAIL:
        tail_queries = _load(run + places * (3 * HEADS * DIM), real, BODY, TAIL, DIM)
        tail_result = tl.zeros([QUERIES, TAIL], tl.float32)
    top, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)

    for first in range(0, length, KEYS):
        tokens = first + tl.arange(0, KEYS)
        seen = tokens < length
        keys = run + (tokens.to(tl.int64) * 3 + 1) * (HEADS * DIM)
        values = keys + HEADS * DIM
        scores = tl.zeros([QUERIES, KEYS], tl.float32)
        scores = product(queries, tl.trans(_load(keys, seen, 0, BODY, DIM)), scores)
        if TAIL:
            scores = product(tail_queries, tl.trans(_load(keys, seen, BODY, TAIL, DIM)), scores)
        scores = tl.where(seen[None, :], scores * SCALE, float("-inf"))
        weights, shrink, top, total = fold(scores, top, total)
        result = product(weights, _load(values, seen, 0, BODY, DIM), result * shrink)
        if TAIL:
            tail_values = _load(values, seen, BODY, TAIL, DIM)
            tail_result = product(weights, tail_values, tail_result * shrink)

    rows = out + ((first_row + places) * HEADS + head) * DIM
    addresses, exist = _columns(rows, real, 0, BODY, DIM)
    tl.store(addresses, result / total[:, None], exist)
    if TAIL:
        tail_addresses, tail_exist = _columns(rows, real, BODY, TAIL, DIM)
        tl.store(tail_addresses, tail_result / total[:, None], tail_exist)
