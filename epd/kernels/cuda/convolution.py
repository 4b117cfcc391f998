"""Gated DeltaNet's convolution over time. `Kernels.delta_rule` gives the layouts."""

import triton
import triton.language as tl

from epd.kernels.cuda.tiles import activate, tile_at

_L2_EPS = tl.constexpr(1e-6)


@triton.jit
def _inputs(
    rows: tl.tensor,
    history_end: tl.tensor,
    places: tl.tensor,
    real: tl.tensor,
    continues: tl.tensor,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """The inputs at `places`, which count from a slice's first row.

    A negative place lies in the state's history, which counts as zero in a new sequence.
    """
    own = tl.load(rows + places.to(tl.int64) * WIDTH, real & (places >= 0), 0.0)
    earlier = tl.load(history_end + places * HISTORY, real & (places < 0) & continues, 0.0)
    return own.to(tl.float32) + earlier


@triton.jit(do_not_specialize=["tables", "owners", "indices", "tiles", "table_stride"])
def convolve(
    projected: tl.tensor,
    mixed: tl.tensor,
    filters: tl.tensor,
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
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write each row's convolved queries, keys and values to `mixed`, and update the history.

    Queries and keys come out at unit length. The grid is [tile, head], over the heads of queries,
    keys and values in turn. With one of ROWS, each row is a slice, and `tiles` is not read.
    """
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM)
    WIDTH: tl.constexpr = CHANNELS + KEY_HEADS * GROUP * (VALUE_DIM + 2)
    HISTORY: tl.constexpr = CHANNELS // KEY_HEADS
    if ROWS == 1:
        first_row, length, offset = tl.program_id(0).to(tl.int64), 1, 0
    else:
        first_row, length, offset = tile_at(tiles, tl.program_id(0))

    head = tl.program_id(1)
    value_head = head - 2 * KEY_HEADS
    is_value = value_head >= 0
    key_head = tl.where(is_value, value_head // GROUP, head % KEY_HEADS).to(tl.int64)
    dims = tl.arange(0, triton.next_power_of_2(max(KEY_DIM, VALUE_DIM)))[None, :]
    exists = dims < tl.where(is_value, VALUE_DIM, KEY_DIM)
    columns = dims + tl.where(
        is_value, 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM, head * KEY_DIM
    )
    history_columns = dims + tl.where(
        is_value, 2 * KEY_DIM + value_head % GROUP * VALUE_DIM, head // KEY_HEADS * KEY_DIM
    )
    block = tl.load(tables + tl.load(owners + first_row) * table_stride)
    state = states + block * block_stride + key_head * head_stride
    history_end = state + (GROUP * KEY_DIM * VALUE_DIM + (TAPS - 1) * HISTORY) + history_columns
    rows, continues = projected + first_row * WIDTH + columns, tl.load(indices + first_row) > 0

    places = offset + tl.arange(0, ROWS)[:, None]
    real = exists & (places < length)
    result = tl.zeros(real.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = places + (tap + 1 - TAPS)
        inputs = _inputs(rows, history_end, earlier, real, continues, WIDTH, HISTORY)
        result += inputs * tl.load(filters + tap * CHANNELS + columns, exists, 0.0)
    result = activate(result, "silu")
    result *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(result * result, 1) + _L2_EPS))[:, None]
    tl.store(mixed + (first_row + places) * CHANNELS + columns, result, real)

    # Only a slice's first tile reads the history, so that tile alone may replace it.
    if offset == 0:
        back = tl.arange(0, triton.next_power_of_2(TAPS))[:, None] + (1 - TAPS)
        kept = exists & (back < 0)
        latest = _inputs(rows, history_end, length + back, kept, continues, WIDTH, HISTORY)
        tl.debug_barrier()
        tl.store(history_end + back * HISTORY, latest, kept)
