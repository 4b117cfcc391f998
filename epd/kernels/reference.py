"""Every hot operation in plain torch. This runs on any device, and defines what is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.protocol.prompt import BLOCK_SIZE

Activation = Literal["none", "gelu", "gelu_tanh", "quick_gelu"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Project the contiguous rows of `x`, [row, in], and add `residual`, [row, out]."""


@dataclass(frozen=True, slots=True)
class Rotation:
    """The cosine and sine of each row's rotary angles, [row, head_dim / 2], in float32."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """One layer of a decoder."""

    attention_norm: Tensor
    qkv: Linear
    head_gains: Tensor | None  # of a norm on each query and key head: [head, head_dim]
    out: Linear
    mlp_norm: Tensor
    gated: Linear
    down: Linear


Lookup = Callable[[Tensor], Tensor]  # a table's rows by their indices, as `compute`
Stack = Callable[[Tensor, Rotation, list[Tensor], PagedBatch], Tensor]


class Kernels:
    """Weights, KV and embeddings are stored in `dtype`; what flows between calls is `compute`."""

    name = "torch"
    replayable = False  # whether attention learns its contexts from tensors alone, as a graph must

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.compute = dtype
        self.pace: Callable[[], None] = lambda: None  # called within long work, to retake threads

    def place(self, weight: Tensor) -> Tensor:
        """A small weight, such as a norm's, ready to combine with activations."""
        return weight.to(self.device, self.compute, copy=True)

    def pool(self, shape: Sequence[int]) -> Tensor:
        """Room for KV. Left unwritten, it costs no host memory."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """Pack `weight`, [out, in], once. The result keeps no reference to the arguments."""
        weight = self.place(weight)
        bias = None if bias is None else self.place(bias)
        activate = ACTIVATIONS[activation]
        return with_residual(lambda x: activate(F.linear(x, weight, bias)))

    def gated_linear(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Linear:
        """silu(x @ gate.T) * (x @ up.T), as one product. `bias` is the gate's and then up's."""
        both = self.linear(torch.cat([gate, up]), bias)

        def project(x: Tensor) -> Tensor:
            gates, values = both(x).chunk(2, dim=-1)
            return F.silu(gates) * values

        return with_residual(project)

    def lookup(self, table: Tensor) -> Lookup:
        table = table.to(self.device, self.dtype, copy=True)
        return lambda indices: table[indices].to(self.compute)

    def tied(self, table: Tensor) -> tuple[Lookup, Linear]:
        """Embeddings that are the output's weights too, and are held once."""
        table = self.place(table)
        return table.__getitem__, with_residual(lambda x: F.linear(x, table))

    def stack(
        self, layers: Sequence[LayerWeights], heads: int, head_dim: int, eps: float
    ) -> Stack | None:
        """All of a decoder's layers as one call, if these kernels have that. It overwrites `x`."""
        return None

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def vision_attention(
        self, qkv: Tensor, heads: int, lengths: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        """Rows attend within their own run of `lengths`. `qkv` is [row, 3 * width]."""
        split = qkv.view(len(qkv), 3 * heads, -1)
        if rotation:
            split[:, : 2 * heads] = rotate(split[:, : 2 * heads], rotation)
        shapes = [(len(list(equal)), length) for length, equal in groupby(lengths)]
        outputs = []
        for rows, shape in zip(
            split.split([n * length for n, length in shapes]), shapes, strict=True
        ):
            batch = rows.view(*shape, 3, heads, -1).permute(2, 0, 3, 1, 4)
            outputs.append(F.scaled_dot_product_attention(*batch).transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1).contiguous()

    def paged_attention(
        self, qkv: Tensor, rotation: Rotation, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend causally.

        `qkv` is [row, (heads + 2 * kv_heads) * head_dim], and may be overwritten. `kv` is one
        layer's strided view of the pool, [block, kv_head, 2, block_size, head_dim]. The result is
        [row, heads * head_dim].
        """
        kv_heads, head_dim = kv.shape[1], kv.shape[4]
        heads = qkv.view(len(qkv), -1, head_dim)
        rotated = rotate(heads[:, :-kv_heads], rotation)
        blocks, offsets = batch.slots
        kv[blocks, :, 0, offsets] = rotated[:, -kv_heads:].to(kv.dtype)
        kv[blocks, :, 1, offsets] = heads[:, -kv_heads:].to(kv.dtype)

        queries = rotated[:, :-kv_heads].split([piece.length for piece in batch.slices])
        outputs = [
            _attend(query, kv, table, piece.end)
            for query, table, piece in zip(queries, batch.tables, batch.slices, strict=True)
        ]
        return torch.cat(outputs).flatten(1)

    def normed_attention(
        self,
        qkv: Tensor,
        gains: Tensor,
        eps: float,
        rotation: Rotation,
        kv: Tensor,
        batch: PagedBatch,
    ) -> Tensor:
        """`paged_attention` after an RMS norm of each query and key head: [head, head_dim]."""
        heads = qkv.view(len(qkv), -1, gains.shape[1])[:, : len(gains)]
        torch.mul(F.rms_norm(heads, gains.shape[1:], eps=eps), gains, out=heads)
        return self.paged_attention(qkv, rotation, kv, batch)


def with_residual(project: Callable[[Tensor], Tensor]) -> Linear:
    def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = project(x)
        return y if residual is None else y.add_(residual)

    return linear


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (i, i + head_dim / 2) of `heads`, [row, head, head_dim], by its angle."""
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _attend(query: Tensor, kv: Tensor, table: Tensor, context: int) -> Tensor:
    """`query`, [row, head, head_dim], holds the last rows of a sequence of `context` tokens."""
    pages = kv[table[: -(-context // BLOCK_SIZE)]]
    keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :context].to(query.dtype)
    rows = len(query)
    mask = None
    if 1 < rows < context:
        mask = torch.ones(rows, context, dtype=torch.bool, device=query.device).tril(context - rows)
    attended = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        keys[None],
        values[None],
        attn_mask=mask,
        is_causal=rows == context,
        enable_gqa=True,
    )
    return attended[0].transpose(0, 1)
