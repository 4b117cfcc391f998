"""Launch the Triton kernels on torch tensors. Products and layer norms stay with torch."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.cuda import paged, rows, vision
from epd.kernels.cuda.softmax import LOG2_E
from epd.kernels.device import upload
from epd.kernels.ops import AttentionOptions, Linear, Rotation
from epd.kernels.quantized import Weight
from epd.kernels.reference import CAUSAL, Activation, Kernels, with_residual

_LEAST_SIDE = 16  # of a product in Triton
_ROW_VALUES = 2048  # a program of narrow rows takes several, up to this
_PROGRAMS = 512  # enough to fill a large GPU a few times over
_LEAST_SPLITS = 4  # so that one long context does not hold up a large batch


class TritonKernels(Kernels):
    name = "Triton"
    replayable = True

    def gated_linear(
        self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Linear:
        if activation != "silu":
            return super().gated_linear(gate, up, bias, activation)
        both, width = self.fused_linear([gate, up], bias), len(gate)
        columns = min(_padded(width), _ROW_VALUES)
        each = _ROW_VALUES // columns

        def project(x: Tensor) -> Tensor:
            out = x.new_empty(len(x), width)
            grid = -(-len(x) // each), -(-width // columns)
            rows.gate[grid](both(x), out, len(x), width, each, columns)
            return out

        return with_residual(project)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, width = x.contiguous(), x.shape[-1]
        out, count, columns = torch.empty_like(x), x.numel() // width, _padded(width)
        each = max(_ROW_VALUES // columns, 1)
        rows.rms_norm[(-(-count // each),)](
            x, weight, out, count, eps, width, each, columns, num_warps=8 if each == 1 else 4
        )
        return out

    def vision_attention(
        self, qkv: Tensor, heads: int, lengths: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        qkv, dim = qkv.contiguous(), qkv.shape[1] // (3 * heads)
        if rotation:
            rows.rotate[(len(qkv),)](qkv, *_angles(rotation), heads, dim)
        body = max(_padded(dim + 1) // 2, _LEAST_SIDE)
        tail = _padded(dim - body) if dim > body else 0
        queries, keys = self._tile(dim)
        if max(lengths) <= 64:  # windows
            queries = min(queries, 64)
        tiles = _tiles_of_runs(tuple(lengths), queries, self.device)
        out = qkv.new_empty(len(qkv), heads * dim)
        vision.attend_runs[len(tiles), heads](
            qkv, out, tiles, LOG2_E * dim**-0.5, heads, dim, body, tail, queries, keys,
            num_warps=8 if queries > 64 else 4,
        )  # fmt: skip
        return out

    def paged_attention(
        self,
        qkv: Tensor,
        rotation: Rotation,
        kv: Tensor,
        batch: PagedBatch,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        # With no eps, the kernel reads no gain.
        gains, eps = (
            (qkv, None) if options.gains is None else (options.gains.contiguous(), options.eps)
        )
        qkv, (_, kv_heads, _, _, dim) = qkv.contiguous(), kv.shape
        heads = qkv.shape[1] // dim - 2 * kv_heads
        strides = batch.tables.stride(0), *kv.stride()[:2]
        rows.rotate_and_store[(len(qkv),)](
            qkv, kv, *_angles(rotation), gains, batch.tables, batch.owners, batch.indices,
            *strides, eps, heads, kv_heads, dim,
        )  # fmt: skip

        out = qkv.new_empty(len(qkv), heads * dim)
        group, (queries, keys) = heads // kv_heads, self._tile(dim)
        shape = LOG2_E * dim**-0.5, kv_heads, group, dim, _padded(dim)
        if singles := batch.singles:
            splits = -(-_PROGRAMS // (singles * kv_heads))
            splits = min(max(splits, _LEAST_SPLITS), paged.MOST_SPLITS.value)
            partials = qkv.new_empty(singles, heads, splits, dim, dtype=torch.float32)
            masses = partials.new_empty(singles, heads, splits)
            paged.attend_splits[singles, kv_heads, splits](
                qkv, kv, partials, masses, batch.tables, batch.indices, splits,
                *strides, *shape, _padded(group), keys,
            )  # fmt: skip
            paged.join_splits[singles, heads](
                partials, masses, out, batch.indices, splits, dim, _padded(dim)
            )
        if singles < len(qkv):
            queries = max(queries, _padded(group))
            tiles = batch.tiles(queries // group)
            paged.attend_chunks[(len(tiles) * kv_heads,)](
                qkv, kv, out, batch.tables, batch.owners, batch.indices, tiles,
                *strides, *shape, queries, keys, num_warps=8 if queries > 64 else 4,
            )  # fmt: skip
        return out

    def _tile(self, dim: int) -> tuple[int, int]:
        """Queries and keys at a time. They fit the 99 KiB of shared memory of the lesser GPUs."""
        return (128, 64) if self.dtype.itemsize == 2 and dim <= 128 else (32, 16)


def _padded(count: int) -> int:
    """The power of two that holds `count`."""
    return max(1 << (count - 1).bit_length(), _LEAST_SIDE)


def _angles(rotation: Rotation) -> tuple[Tensor, Tensor]:
    return rotation.cos.contiguous(), rotation.sin.contiguous()


@lru_cache(maxsize=4)  # every layer of a tower asks for the same one or two
def _tiles_of_runs(lengths: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    tiles, first_row = [], 0
    for length in lengths:
        tiles += [(first_row, length, place) for place in range(0, length, size)]
        first_row += length
    return upload(tiles, device)
