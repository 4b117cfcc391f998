"""The delta rule: token by token for decode, and in chunks for prefill.

The arithmetic is that of `epd.kernels.delta_rule`. Queries, keys and values come from `mixed`,
which the convolution wrote. The rule treats each column of a value head's matrix on its own, so a
program takes COLUMNS columns and keeps them in registers, in float32.
"""

import triton
import triton.language as tl

from epd.kernels.cuda.tiles import product, tile_at

CHUNK = tl.constexpr(64)
_DOUBLINGS = tl.constexpr(6)  # from blocks of one row to a block of CHUNK rows

_VARYING = ["tables", "owners", "indices", "tiles", "table_stride"]


@triton.jit
def _gates(
    logits: tl.tensor,
    real: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One head's writing strength, and the logarithm of its decay. Both are 0 unless `real`."""
    strength = tl.sigmoid(tl.load(logits, real, 0.0).to(tl.float32))
    x = tl.load(logits + VALUE_HEADS, real, 0.0).to(tl.float32) + tl.load(decay_bias)
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.where(real, strength, 0.0), tl.where(real, tl.load(decay_rate) * softplus, 0.0)


@triton.jit(do_not_specialize=_VARYING)
def advance_tokens(
    projected: tl.tensor,
    mixed: tl.tensor,
    recalled: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    states: tl.tensor,
    tables: tl.tensor,
    indices: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For rows that are each a slice. The grid is [tile of columns, value head, row]."""
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2)
    head, row = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    dims, columns = tl.arange(0, KEY_DIMS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    queries = mixed + row * CHANNELS + head // GROUP * KEY_DIM + dims
    query = tl.load(queries, dims < KEY_DIM, 0.0).to(tl.float32)[:, None]
    key = tl.load(queries + KEY_HEADS * KEY_DIM, dims < KEY_DIM, 0.0).to(tl.float32)[:, None]
    values = mixed + row * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    value = tl.load(values, columns < VALUE_DIM, 0.0).to(tl.float32)
    logits = projected + (row + 1) * WIDTH - 2 * VALUE_HEADS + head
    strength, log_decay = _gates(
        logits, row >= 0, decay_rate + head, decay_bias + head, VALUE_HEADS
    )

    state = states + tl.load(tables + row * table_stride) * block_stride
    matrix = state + head // GROUP * head_stride + head % GROUP * (KEY_DIM * VALUE_DIM)
    cells = matrix + dims[:, None] * VALUE_DIM + columns[None, :]
    exists = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    memory = tl.load(cells, exists & (tl.load(indices + row) > 0), 0.0) * tl.exp(log_decay)
    memory += key * (strength * (value - tl.sum(key * memory, 0)))[None, :]
    tl.debug_barrier()  # in a small matrix, several threads read a cell that one overwrites
    tl.store(cells, memory, exists)
    out = tl.sum(query * memory, 0) * KEY_DIM**-0.5
    tl.store(recalled + (row * VALUE_HEADS + head) * VALUE_DIM + columns, out, columns < VALUE_DIM)


@triton.jit
def _inverse(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus `lower`, which is strictly lower triangular.

    Substitution would take a step for each row. This takes two products for each doubling of the
    inverted blocks on the diagonal, since the inverse of [[A, 0], [C, B]] has -B' C A' below A'.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, _DOUBLINGS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        partial = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(partial, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=_VARYING)
def solve_chunks(
    projected: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    totals: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    tiles: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The part of a chunk's work that needs no state. The grid is [chunk, value head].

    `totals`, [row, head], gets the logarithm of the decay since the chunk began. `squares`,
    [row, head, 2, CHUNK], gets two matrices a chunk: the first turns the rows' errors into their
    corrections, and the second weighs those corrections for each query.
    """
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2)
    first_row, length, offset = tile_at(tiles, tl.program_id(0))
    head, lanes, dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_DIMS)[None, :]
    rows, real = first_row + offset + lanes, offset + lanes < length
    logits = projected + (rows + 1) * WIDTH - 2 * VALUE_HEADS + head
    strength, log_decay = _gates(logits, real, decay_rate + head, decay_bias + head, VALUE_HEADS)
    total = tl.cumsum(log_decay, 0)
    tl.store(totals + rows * VALUE_HEADS + head, total, real)
    i, j = lanes[:, None], lanes[None, :]
    between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))

    sources = mixed + rows[:, None] * CHANNELS + head // GROUP * KEY_DIM + dims
    queries = tl.load(sources, real[:, None] & (dims < KEY_DIM), 0.0)
    keys = tl.load(sources + KEY_HEADS * KEY_DIM, real[:, None] & (dims < KEY_DIM), 0.0)
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    targets = squares + (rows[:, None] * VALUE_HEADS + head) * (2 * CHUNK) + j
    tl.store(targets + CHUNK, between * product(queries, tl.trans(keys), zeros), real[:, None])
    overlaps = strength[:, None] * between * product(keys, tl.trans(keys), zeros)
    solver = _inverse(tl.where(i > j, overlaps, 0.0), PRECISION) * strength[None, :]
    tl.store(targets, solver, real[:, None])


@triton.jit(do_not_specialize=_VARYING)
def advance_chunks(
    mixed: tl.tensor,
    squares: tl.tensor,
    totals: tl.tensor,
    recalled: tl.tensor,
    states: tl.tensor,
    tables: tl.tensor,
    owners: tl.tensor,
    indices: tl.tensor,
    tiles: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take a slice's state through its chunks. The grid is [tile of columns, value head, slice]."""
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    first_row, length, _ = tile_at(tiles, tl.program_id(2))
    head, lanes, dims = tl.program_id(1).to(tl.int64), tl.arange(0, CHUNK), tl.arange(0, KEY_DIMS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    state = states + tl.load(tables + tl.load(owners + first_row) * table_stride) * block_stride
    matrix = state + head // GROUP * head_stride + head % GROUP * (KEY_DIM * VALUE_DIM)
    cells = matrix + dims[:, None] * VALUE_DIM + columns
    exists = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)
    memory = tl.load(cells, exists & (tl.load(indices + first_row) > 0), 0.0)

    zeros = tl.zeros([CHUNK, COLUMNS], tl.float32)
    for offset in range(0, length, CHUNK):
        rows, real = (first_row + offset + lanes)[:, None], (offset + lanes < length)[:, None]
        row_heads, real_values = rows * VALUE_HEADS + head, real & (columns < VALUE_DIM)
        sources = mixed + rows * CHANNELS + head // GROUP * KEY_DIM + dims[None, :]
        queries = tl.load(sources, real & (dims < KEY_DIM)[None, :], 0.0)
        keys = tl.load(sources + KEY_HEADS * KEY_DIM, real & (dims < KEY_DIM)[None, :], 0.0)
        values = mixed + rows * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
        square = squares + row_heads * (2 * CHUNK) + lanes[None, :]
        last_row = first_row + tl.minimum(offset + CHUNK, length) - 1
        last = tl.load(totals + last_row * VALUE_HEADS + head)
        total = tl.load(totals + row_heads, real, 0.0)

        rounded = memory.to(keys.dtype)  # for the products only, so that no error adds up
        errors = tl.load(values, real_values, 0.0) - tl.exp(total) * product(keys, rounded, zeros)
        corrections = product(tl.load(square, real, 0.0), errors.to(keys.dtype), zeros)
        out = tl.exp(total) * product(queries, rounded, zeros)
        out = product(tl.load(square + CHUNK, real, 0.0), corrections.to(keys.dtype), out)
        tl.store(recalled + row_heads * VALUE_DIM + columns, out * KEY_DIM**-0.5, real_values)
        decayed = (corrections * tl.exp(last - total)).to(keys.dtype)
        memory = product(tl.trans(keys), decayed, memory * tl.exp(last))
    tl.store(cells, memory, exists)
