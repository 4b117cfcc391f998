"""What is done to each row on its own, in one pass over it and in float32."""

import triton
import triton.language as tl

from epd.kernels.cuda.paged import PAGE


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, real, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPS)[:, None]
    gains = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values * scale * gains, real)


@triton.jit(do_not_specialize=["count"])
def gate(
    both: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of `both` has WIDTH gates, and then their values."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < WIDTH)
    gates = tl.load(both + rows * 2 * WIDTH + columns, real, 0.0).to(tl.float32)
    values = tl.load(both + (rows * 2 + 1) * WIDTH + columns, real, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gates * tl.sigmoid(gates) * values, real)


@triton.jit
def _turn(
    source: tl.tensor,
    target: tl.tensor,
    target_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Norm one row's heads if there is an EPS, and rotate them. `target` may be `source`."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(DIM // 2))[None, :]
    real, cells = (heads < HEADS) & (pairs < DIM // 2), heads * DIM + pairs
    low = tl.load(source + cells, real, 0.0).to(tl.float32)
    high = tl.load(source + cells + DIM // 2, real, 0.0).to(tl.float32)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + EPS)[:, None]
        low *= scale * tl.load(gains + cells, real, 0.0).to(tl.float32)
        high *= scale * tl.load(gains + cells + DIM // 2, real, 0.0).to(tl.float32)
    c = tl.load(cos + pairs, pairs < DIM // 2, 0.0)
    s = tl.load(sin + pairs, pairs < DIM // 2, 0.0)
    # Where a tile is smaller than the program, several threads read a value that one overwrites.
    tl.debug_barrier()
    targets = target + heads.to(tl.int64) * target_stride + pairs
    tl.store(targets, low * c - high * s, real)
    tl.store(targets + DIM // 2, high * c + low * s, real)


@triton.jit
def rotate(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """A tower's queries and keys, in place. The grid is the rows."""
    row = tl.program_id(0).to(tl.int64)
    heads, angles = qkv + row * (3 * HEADS * DIM), row * (DIM // 2)
    _turn(heads, heads, DIM, cos + angles, sin + angles, heads, None, 2 * HEADS, DIM)


@triton.jit(do_not_specialize=["tables", "owners", "indices", "table_stride"])
def rotate_and_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    tables: tl.tensor,
    owners: tl.tensor,
    indices: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Queries turn in place, and keys on their way into the pool. The grid is the rows."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row)
    block = tl.load(tables + tl.load(owners + row) * table_stride + index // PAGE)
    slot = kv + block * block_stride + index % PAGE * DIM
    queries = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)
    keys = queries + HEADS * DIM
    cos, sin = cos + row * (DIM // 2), sin + row * (DIM // 2)
    _turn(queries, queries, DIM, cos, sin, gains, EPS, HEADS, DIM)
    _turn(keys, slot, head_stride, cos, sin, gains + HEADS * DIM, EPS, KV_HEADS, DIM)

    heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    real = (heads < KV_HEADS) & (dims < DIM)
    values = tl.load(keys + (KV_HEADS + heads) * DIM + dims, real)
    tl.store(slot + heads.to(tl.int64) * head_stride + PAGE * DIM + dims, values, real)
