"""Norm and rotate attention heads, and write keys and values into the pool.

A program takes LANES heads, which are counted through the rows. Arithmetic is in float32.
"""

import triton
import triton.language as tl

from epd.kernels.cuda.paged import PAGE


@triton.jit
def _rotated(
    sources: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    real: tl.tensor,
    normed: tl.tensor,
    turning: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """The heads at `sources`, [lane, head_dim], which the caller may then overwrite.

    Each tensor argument is [lane, 1]: a head's addresses, and then whether the head exists, takes
    the norm and is rotated. Without an EPS no head takes the norm.
    """
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    is_low, exists = dims < PAIRS, real & (dims < DIM)
    turns = exists & turning & (dims < 2 * PAIRS)
    partner_dims = tl.where(is_low, dims + PAIRS, dims - PAIRS)
    values = tl.load(sources + dims, exists, 0.0).to(tl.float32)
    partners = tl.load(sources + partner_dims, turns, 0.0).to(tl.float32)
    if EPS is not None:
        scale = tl.where(normed, tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + EPS), 1.0)
        values *= scale * tl.load(gains + dims, exists & normed, 1.0).to(tl.float32)
        partners *= scale * tl.load(gains + partner_dims, turns & normed, 1.0).to(tl.float32)
    values *= tl.load(cos + dims % PAIRS, turns, 1.0)
    values += tl.load(sin + dims % PAIRS, turns, 0.0) * tl.where(is_low, -partners, partners)
    tl.debug_barrier()  # a thread reads partners that another thread is about to overwrite
    return values


@triton.jit(do_not_specialize=["count"])
def rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Rotate the queries and keys of a tower's `count` rows in place."""
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    rows, heads = (lanes // (2 * HEADS)).to(tl.int64), lanes % (2 * HEADS)
    sources, angles, real = qkv + (rows * 3 * HEADS + heads) * DIM, rows * (DIM // 2), rows < count
    values = _rotated(
        sources, cos + angles, sin + angles, sources, real, real, real, None, DIM, DIM // 2
    )
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(sources + dims, values, real & (dims < DIM))


@triton.jit(do_not_specialize=["tables", "owners", "indices", "count", "table_stride"])
def rotate_and_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    tables: tl.tensor,
    owners: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    EPS: tl.constexpr,
    NORMED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Queries change in place, and keys and values on their way into the pool.

    The first NORMED heads of a row take the norm. KV_HEADS is 0 for a layer that stores nothing.
    """
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    rows, heads = lanes // (HEADS + 2 * KV_HEADS), lanes % (HEADS + 2 * KV_HEADS)
    sources, angles = qkv + lanes.to(tl.int64) * DIM, rows.to(tl.int64) * PAIRS
    real, is_value = rows < count, heads >= HEADS + KV_HEADS
    values = _rotated(
        sources, cos + angles, sin + angles, gains + heads * DIM, real, heads < NORMED, ~is_value,
        EPS, DIM, PAIRS,
    )  # fmt: skip
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(sources + dims, values, real & (heads < HEADS) & (dims < DIM))
    if KV_HEADS:
        index, owner = tl.load(indices + rows, real, 0), tl.load(owners + rows, real, 0)
        block = tl.load(tables + owner * table_stride + index // PAGE, real, 0)
        kv_head = ((heads - HEADS) % KV_HEADS).to(tl.int64)
        slot = tl.where(is_value, PAGE, 0) + index % PAGE
        targets = kv + block * block_stride + kv_head * head_stride + slot * DIM
        tl.store(targets + dims, values, real & (heads >= HEADS) & (dims < DIM))
