"""One product for every format of weight, and the rounding of its inputs to FP8."""

import triton
import triton.language as tl

from epd.kernels.cuda.experts import find_tile
from epd.kernels.cuda.tiles import product

_LARGEST_FP8 = tl.constexpr(448.0)


@triton.jit(do_not_specialize=["count"])
def round_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Each group of a row gets its own scale. The grid is [tile of rows, group]."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inner = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[None, :]
    exist = (rows < count) & (inner < INPUTS)
    values = tl.load(x + rows * INPUTS + inner, exist, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / _LARGEST_FP8
    tl.store(out + rows * INPUTS + inner, (values / scale).to(tl.float8e4nv), exist)
    tl.store(scales + rows * tl.cdiv(INPUTS, GROUP) + tl.program_id(1), scale, rows < count)


@triton.jit
def _load_values(
    values: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[row, DEPTH] of a weight, without scale or zero."""
    EACH: tl.constexpr = 2 if FORMAT == "int4" else 1
    WIDTH: tl.constexpr = (INPUTS + EACH - 1) // EACH
    inner = start // EACH + tl.arange(0, DEPTH // EACH)[None, :]
    tile = tl.load(values + rows * WIDTH + inner, inner < WIDTH, 0.0)
    if FORMAT == "int4":
        tile = tl.interleave(tile & 15, tile >> 4)
    elif FORMAT == "fp8 bytes":  # with a zero put in after the sign, e4m3 is a float16 / 256
        bits = tile.to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    return tile


@triton.jit(do_not_specialize=["count"])
def multiply_quantized(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    values: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    out: tl.tensor,
    count: tl.tensor,
    order: tl.tensor | None,
    bounds: tl.tensor | None,
    slots: tl.tensor | None,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`count` rows of `x` times a matrix. The grid is [tile of rows, tile of columns].

    `values` is [matrix, output, input]; `scales` and `zeros` are [matrix, group, output]. With
    `x_scales`, both sides are FP8 and multiply as they are. Otherwise each tile of the weight is
    dequantised to the dtype of `x`.

    With EXPERTS, the rows are the pairs of experts.py. Expert `e` has the matrix `slots[e]`, and
    is left to another launch if that is -1.
    """
    if EXPERTS is None:
        matrix, first, end = 0, tl.program_id(0).to(tl.int64) * ROWS, count
    else:
        expert, first, end = find_tile(bounds, tl.program_id(0), EXPERTS, ROWS)
        matrix = tl.load(slots + expert)
        end = tl.where(matrix < 0, 0, end)
    if first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        real = rows < end
        if EXPERTS is not None:
            rows = tl.load(order + rows, real, 0)
        sources = rows // PAIRS_A_ROW
        columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        outputs = tl.minimum(columns, OUTPUTS - 1)[:, None]  # so that no load needs a mask for them
        by_group = matrix * tl.cdiv(INPUTS, GROUP) * OUTPUTS + outputs
        result = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inner = start + tl.arange(0, DEPTH)[None, :]
            inputs = tl.load(x + sources * INPUTS + inner, real & (inner < INPUTS), 0.0)
            tile = _load_values(values, matrix * OUTPUTS + outputs, start, FORMAT, INPUTS, DEPTH)
            if GROUP % DEPTH == 0 or GROUP >= INPUTS:
                cells = by_group + start // GROUP * OUTPUTS
            else:
                cells = by_group + tl.minimum(inner, INPUTS - 1) // GROUP * OUTPUTS
            if x_scales is not None:
                own = tl.load(x_scales + sources * tl.cdiv(INPUTS, DEPTH) + start // DEPTH, real, 0)
                result += tl.dot(inputs, tile.T) * own * tl.load(scales + cells).to(tl.float32).T
            else:
                if zeros is not None:
                    tile = tile.to(tl.float32) - tl.load(zeros + cells).to(tl.float32)
                elif FORMAT == "int4":
                    tile = tile.to(tl.float32) - 8
                if scales is not None:
                    tile = tile.to(tl.float32) * tl.load(scales + cells).to(tl.float32)
                result = product(inputs, tile.to(inputs.dtype).T, result)
        tl.store(out + rows * OUT_STRIDE + columns[None, :], result, real & (columns < OUTPUTS))
