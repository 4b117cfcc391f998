"""Call the C kernels on torch tensors."""

from collections.abc import Sequence
from ctypes import addressof, c_int64
from itertools import accumulate
from math import prod
from typing import cast

import torch
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.cpu.arena import Arena, huge_pages
from epd.kernels.cpu.matrix import FUSED, PackedLinear
from epd.kernels.cpu.structs import Batch, Layer, Pool, address, load_kernels
from epd.kernels.reference import (
    ACTIVATIONS,
    Activation,
    Kernels,
    LayerWeights,
    Linear,
    Lookup,
    Rotation,
    Stack,
    with_residual,
)


class NativeKernels(Kernels):
    """Activations are float32. A head size that the C code does not cover takes the reference."""

    def __init__(self, dtype: torch.dtype, arch: str = "native", int8: bool = False) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = "native int8" if int8 else "native"
        self.compute = torch.float32
        self._weight_dtype = torch.int8 if int8 else dtype
        self._c = load_kernels(dtype, int8, arch)
        self._arena = Arena()
        self._lanes: int = self._c.panel_width()

    def pool(self, shape: Sequence[int]) -> Tensor:
        return huge_pages(prod(shape) * self.dtype.itemsize).view(self.dtype).view(*shape)

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if activation in FUSED:
            return self._pack([weight], bias, activation)
        project, activate = self._pack([weight], bias, "none"), ACTIVATIONS[activation]
        return with_residual(lambda x: activate(project(x)))

    def gated_linear(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Linear:
        return self._pack([gate, up], bias, "gated")

    def tied(self, table: Tensor) -> tuple[Lookup, Linear]:
        head = self._pack([table], None, "none")
        return head.rows, head

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width, y = x.shape[-1], torch.empty_like(x)
        pointers = address(x), address(weight), y.data_ptr()
        self._c.rms_norm(*pointers, x.numel() // width, width, eps, torch.get_num_threads())
        return y

    def vision_attention(
        self, qkv: Tensor, heads: int, lengths: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        rows, width = len(qkv), qkv.shape[1] // 3
        if sum(lengths) != rows:
            raise ValueError(f"runs of {sum(lengths)} rows in all cannot cover {rows}")
        out, ends = qkv.new_empty(rows, width), (c_int64 * len(lengths))(*accumulate(lengths))
        angles = (rotation.cos, rotation.sin) if rotation else (None, None)
        pointers = *map(address, (qkv, *angles, out)), ends
        self._c.vision_attention(
            *pointers, len(ends), heads, width // heads, torch.get_num_threads()
        )
        return out

    def paged_attention(
        self, qkv: Tensor, rotation: Rotation, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = kv.shape
        if head_dim % self._lanes:
            return super().paged_attention(qkv, rotation, kv, batch)
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        out = qkv.new_empty(len(qkv), heads * head_dim)
        pool, rows = _pool(kv, heads), _batch(rotation, batch)
        pointers = addressof(pool), addressof(rows), address(qkv), out.data_ptr()
        self._c.paged_attention(*pointers, torch.get_num_threads())
        return out

    def stack(
        self, layers: Sequence[LayerWeights], heads: int, head_dim: int, eps: float
    ) -> Stack | None:
        if head_dim % self._lanes:
            return None
        structs = (Layer * len(layers))(*map(_layer, layers))

        def run(x: Tensor, rotation: Rotation, kv: list[Tensor], batch: PagedBatch) -> Tensor:
            pool, rows = _pool(kv[0], heads), _batch(rotation, batch)
            stride = (kv[-1].storage_offset() - kv[0].storage_offset()) // max(len(kv) - 1, 1)
            arguments = structs, len(layers), addressof(pool), stride, addressof(rows), address(x)
            if self._c.run_layers(*arguments, eps, torch.get_num_threads()):
                raise MemoryError(f"no memory for a step of {len(x)} rows")
            return x

        return run

    def _pack(self, weights: list[Tensor], bias: Tensor | None, activation: str) -> PackedLinear:
        return PackedLinear(self._c, self._arena, weights, bias, activation, self._weight_dtype)


def _pool(kv: Tensor, heads: int) -> Pool:
    return Pool(kv.data_ptr(), *kv.stride()[:2], heads, kv.shape[1], kv.shape[4])


def _batch(rotation: Rotation, batch: PagedBatch) -> Batch:
    places = (tensor.data_ptr() for tensor in (batch.tables, batch.owners, batch.indices))
    sizes = len(batch.indices), batch.tables.shape[1]
    return Batch(address(rotation.cos), address(rotation.sin), *places, *sizes)


def _layer(weights: LayerWeights) -> Layer:
    norms = weights.attention_norm, weights.head_gains, weights.mlp_norm
    matrices = weights.qkv, weights.out, weights.gated, weights.down
    return Layer(*map(address, norms), *(cast(PackedLinear, m).address for m in matrices))
