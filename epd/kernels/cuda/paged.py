"""Causal attention that reads keys and values where they lie in the pool.

A program takes all the query heads of one KV head, so that it reads each key once. Queries are the
leading heads of the rows of `qkv`. Block numbers and rows are int64, and so is every offset that is
made from them.
"""

import triton
import triton.language as tl

from epd.kernels.cuda.softmax import fold, product
from epd.protocol.prompt import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
MOST_SPLITS = tl.constexpr(64)
_LEAST_SPAN = tl.constexpr(128)  # tokens a split; a whole number of tiles of keys

# These differ from step to step, and Triton would compile again for each alignment.
_VARYING = ["tables", "table_stride", "owners", "indices", "tiles", "splits"]


@triton.jit
def _attend(
    queries: tl.tensor,
    places: tl.tensor,
    pages: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    result: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Go on over tokens `start` up to `end`. Unless MASKED, they are whole tiles that all see."""
    dims = tl.arange(0, queries.shape[1])
    for first in range(start, end, KEYS):
        tokens = first + tl.arange(0, KEYS)
        wanted = (dims < DIM)[None, :]
        if MASKED:  # what lies beyond `end` is another request's, and may be NaN
            blocks = tl.load(table + tokens // PAGE, tokens < end, 0)
            wanted = wanted & (tokens < end)[:, None]
        else:
            blocks = tl.load(table + tokens // PAGE)
        slots = pages + (blocks * block_stride + tokens % PAGE * DIM)[:, None] + dims[None, :]
        keys = tl.load(slots, wanted, 0.0)
        scores = tl.zeros([queries.shape[0], KEYS], tl.float32)
        scores = product(queries, tl.trans(keys), scores) * SCALE
        if MASKED:
            scores = tl.where(tokens[None, :] <= places[:, None], scores, float("-inf"))
        weights, shrink, top, total = fold(scores, top, total)
        result = product(weights, tl.load(slots + PAGE * DIM, wanted, 0.0), result * shrink)
    return result, top, total


@triton.jit(do_not_specialize=_VARYING)
def attend_chunks(
    qkv: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    tables: tl.tensor,
    owners: tl.tensor,
    indices: tl.tensor,
    tiles: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes a KV head and a tile: a first row and a count, up to QUERIES // GROUP."""
    tile, kv_head = tl.program_id(0) // KV_HEADS, (tl.program_id(0) % KV_HEADS).to(tl.int64)
    first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    start = tl.load(indices + first_row).to(tl.int32)
    table = tables + tl.load(owners + first_row) * table_stride
    pages = kv + kv_head * head_stride

    lanes, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)
    rows, heads = first_row + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    real = (lanes // GROUP < count)[:, None] & (dims < DIM)[None, :]
    sources = (rows * KV_HEADS * (GROUP + 2) + heads) * DIM
    queries = tl.load(qkv + sources[:, None] + dims[None, :], real, 0.0)
    places = start + lanes // GROUP

    result = tl.zeros([QUERIES, DIMS], tl.float32)
    top, total = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    seen_by_all = start // KEYS * KEYS
    result, top, total = _attend(
        queries, places, pages, block_stride, table, 0, seen_by_all, result, top, total,
        SCALE, DIM, KEYS, False,
    )  # fmt: skip
    result, top, total = _attend(
        queries, places, pages, block_stride, table, seen_by_all, start + count, result, top, total,
        SCALE, DIM, KEYS, True,
    )  # fmt: skip
    targets = (rows * KV_HEADS * GROUP + heads) * DIM
    tl.store(out + targets[:, None] + dims[None, :], result / total[:, None], real)


@triton.jit
def _span(context: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The grid is fixed when a graph is captured, so the device divides each context itself."""
    return tl.cdiv(context, splits * _LEAST_SPAN) * _LEAST_SPAN


@triton.jit(do_not_specialize=_VARYING)
def attend_splits(
    qkv: tl.tensor,
    kv: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    tables: tl.tensor,
    indices: tl.tensor,
    splits: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """For rows that are each a segment. The grid is [row, KV head, split].

    A split that has tokens leaves its result in `partials`, [row, head, split, head_dim], and the
    logarithm of its weight in `masses`.
    """
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    context = tl.load(indices + row).to(tl.int32) + 1
    span = _span(context, splits)
    start = tl.program_id(2) * span
    if start < context:
        end = tl.minimum(start + span, context)
        lanes, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)
        heads = kv_head * GROUP + lanes
        real = (lanes < GROUP)[:, None] & (dims < DIM)[None, :]
        sources = (row * KV_HEADS * (GROUP + 2) + heads) * DIM
        result, top, total = _attend(
            tl.load(qkv + sources[:, None] + dims[None, :], real, 0.0),
            tl.zeros([QUERIES], tl.int32) + end - 1,
            kv + kv_head * head_stride, block_stride, tables + row * table_stride, start, end,
            tl.zeros([QUERIES, DIMS], tl.float32),
            tl.full([QUERIES], float("-inf"), tl.float32),
            tl.zeros([QUERIES], tl.float32),
            SCALE, DIM, KEYS, True,
        )  # fmt: skip
        cells = (row * KV_HEADS * GROUP + heads) * splits + tl.program_id(2)
        tl.store(partials + cells[:, None] * DIM + dims[None, :], result / total[:, None], real)
        tl.store(masses + cells, top + tl.log2(total), lanes < GROUP)


@triton.jit(do_not_specialize=_VARYING)
def join_splits(
    partials: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    indices: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """The grid is [row, head]."""
    row = tl.program_id(0).to(tl.int64)
    head = row * tl.num_programs(1) + tl.program_id(1)
    context = tl.load(indices + row).to(tl.int32) + 1
    numbers, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, DIMS)
    used, cells = numbers < tl.cdiv(context, _span(context, splits)), head * splits + numbers
    mass = tl.load(masses + cells, used, float("-inf"))
    weights = tl.exp2(mass - tl.max(mass, 0))
    real = used[:, None] & (dims < DIM)[None, :]
    results = tl.load(partials + cells[:, None] * DIM + dims[None, :], real, 0.0)
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + dims, joined, dims < DIM)
