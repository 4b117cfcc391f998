"""Every hot operation in plain torch. This runs on any device, and defines what is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.delta_rule import delta_rule
from epd.kernels.draw import draw
from epd.kernels.lora_slots import LoraSlots
from epd.kernels.ops import (
    AttentionOptions,
    DeltaRuleWeights,
    Linear,
    Op,
    Rotation,
    RoutedMlps,
    Routing,
    Value,
)
from epd.kernels.quantized import Quantized, Weight, stack_runs
from epd.kernels.rounding import in_four_bits
from epd.protocol.prompt import BLOCK_SIZE

Activation = Literal["none", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}

CAUSAL = AttentionOptions()

_DEQUANTIZED_AT_ONCE = 1 << 21  # values

Lookup = Callable[[Tensor], Tensor]  # a table's rows by their indices, as `compute`


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """One expert's gated MLP. The tensors may be views of a mapped file."""

    gate: Weight
    up: Weight
    down: Weight


class Kernels:
    """Weights, KV and embeddings are stored in `dtype`, and activations are in `compute`."""

    name = "torch"
    # Whether a CUDA graph can replay a step. For that, kernels must read each sequence's length and
    # blocks from tensors, and never from Python values.
    replayable = False
    draw = staticmethod(draw)
    # Whether a residual addition is fused with the norm after it, and not with the product before.
    fuses_add_and_norm = False
    unavailable: str | None = None  # why the device's fast kernels are not used, if they failed
    int8 = False  # whether these kernels round the dense weights that they are given to eight bits
    int4 = False  # whether a decoder's layers round their matrices to four bits for these kernels

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.compute = dtype
        # A tower calls this between its products, so that the worker can adjust its thread count.
        self.pace: Callable[[], None] = lambda: None
        self.tower_lora: LoraSlots | None = None  # if set, a tower's products take its adapters

    def place(self, weight: Tensor) -> Tensor:
        """A small weight, such as a norm's, ready to combine with activations."""
        return weight.to(self.device, self.compute, copy=True)

    def pool(self, nbytes: int) -> Tensor:
        """Bytes for the caches' blocks. Left unwritten, they cost no host memory."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """Pack `weight`, [out, in], once. The result keeps no reference to the arguments."""
        if isinstance(weight, Quantized):
            return self.quantized_linear(weight, bias, activation)
        weight = self.place(weight)
        bias = None if bias is None else self.place(bias)
        activate = ACTIVATIONS[activation]
        return with_residual(lambda x: activate(F.linear(x, weight, bias)))

    def quantized_linear(
        self, weight: Quantized, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """The weight stays packed. Each call dequantises it, a few rows at a time."""
        weight = weight.to(self.device)
        bias = None if bias is None else self.place(bias)
        step = max(_DEQUANTIZED_AT_ONCE // weight.inputs, 1)
        pieces = [weight[first : first + step] for first in range(0, len(weight), step)]
        order = weight.order

        def project(x: Tensor) -> Tensor:
            x = x if order is None else x[:, order]
            y = torch.cat([F.linear(x, p.dequantize_stored().to(x.dtype)) for p in pieces], dim=1)
            return ACTIVATIONS[activation](y if bias is None else y.add_(bias))

        return with_residual(project)

    def fused_linear(
        self, weights: Sequence[Weight], bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """The outputs of `weights` side by side. Neighbours of one format make one product."""
        runs = stack_runs(weights)
        biases = [None] * len(runs) if bias is None else bias.split_with_sizes([*map(len, runs)])
        each = [self.linear(run, own, activation) for run, own in zip(runs, biases, strict=True)]
        if len(each) == 1:
            return each[0]
        return with_residual(lambda x: torch.cat([linear(x) for linear in each], dim=1))

    def gated_linear(
        self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Linear:
        """activation(x @ gate.T) * (x @ up.T), as one product. `bias` is gate's, then up's."""
        both = self.fused_linear([gate, up], bias)

        def project(x: Tensor) -> Tensor:
            gates, values = both(x).chunk(2, dim=-1)
            return ACTIVATIONS[activation](gates) * values

        return with_residual(project)

    def four_bit_linear(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation, gated: bool
    ) -> Linear:
        """As `fused_linear`, or if `gated` as `gated_linear`, with weights rounded to four bits."""
        rounded = [in_four_bits(weight) for weight in weights]
        if gated:
            return self.gated_linear(rounded[0], rounded[1], bias, activation)
        return self.fused_linear(rounded, bias, activation)

    def lookup(self, table: Tensor) -> Lookup:
        table = table.to(self.device, self.dtype, copy=True)
        return lambda indices: table[indices].to(self.compute)

    def tied(self, table: Tensor) -> tuple[Lookup, Linear]:
        """For an embedding table that is also the output head's weight. It is held only once."""
        table = self.place(table)
        return table.__getitem__, with_residual(lambda x: F.linear(x, table))

    def experts(
        self, experts: Sequence[ExpertWeights], activation: Activation, routing: Routing
    ) -> RoutedMlps:
        """Rows are grouped by expert, and an expert that no row chose is not read."""
        mlps = [
            (self.gated_linear(e.gate, e.up, activation=activation), self.linear(e.down))
            for e in experts
        ]

        def run(x: Tensor, router_logits: Tensor) -> Tensor:
            weights, chosen = route(router_logits, routing)
            out = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                rows, ranks = (chosen == expert).nonzero().T
                gated, down = mlps[expert]
                out.index_add_(0, rows, down(gated(x[rows])) * weights[rows, ranks, None].to(x))
            return out

        return run

    def compile(self, ops: Sequence[Op], results: Sequence[Value]) -> Sequence[Op]:
        """Operations that give the same `results`. A fast path merges what it can run at once."""
        return ops

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """`(x + residual) * scale`, and the RMS norm of that."""
        total = (x + residual).mul_(scale)
        return total, self.rms_norm(total, weight, eps)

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
        self,
        qkv: Tensor,
        rotation: Rotation,
        kv: Tensor,
        batch: PagedBatch,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, and attend.

        `qkv` is [row, (heads + 2 * kv_heads) * head_dim], and may be overwritten. `kv` is one
        layer's strided view of the pool, [block, kv_head, 2, block_size, head_dim]. The result is
        [row, heads * head_dim].
        """
        new_heads, head_dim = kv.shape[1] * options.stores, kv.shape[4]
        heads = qkv.view(len(qkv), -1, head_dim)
        if (gains := options.gains) is not None:
            normed = heads[:, : len(gains)]
            torch.mul(F.rms_norm(normed, (head_dim,), eps=options.eps), gains, out=normed)
        query_heads = heads.shape[1] - 2 * new_heads
        rotated = rotate(heads[:, : query_heads + new_heads], rotation)
        if options.stores:
            blocks, offsets = batch.slots
            kv[blocks, :, 0, offsets] = rotated[:, query_heads:].to(kv.dtype)
            kv[blocks, :, 1, offsets] = heads[:, -new_heads:].to(kv.dtype)

        lengths = [piece.length for piece in batch.slices]
        queries = rotated[:, :query_heads].split(lengths)
        lasts = (batch.last_visible if options.bidirectional else batch.indices).split(lengths)
        each = zip(queries, lasts, batch.tables, batch.slices, strict=True)
        return torch.cat([_attend(*arguments, kv, options) for arguments in each]).flatten(1)

    def delta_rule(
        self, projected: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: PagedBatch
    ) -> Tensor:
        """Gated DeltaNet between its projections: convolution, delta rule and gated norm.

        A row of `projected` holds all queries, keys, values and output gates, and then for each
        value head the logit of its writing strength, and for each that of its decay. It may be
        overwritten. The result is [row, value_heads * value_dim].

        `states` is one layer's strided view of the pool, [block, key_head, size], in float32. A key
        head has the matrices of its value heads, [group, key_dim, value_dim], and then its latest
        inputs to the convolution, [tap - 1, (query, key, values)]. Each slice advances its one
        block. For a slice that starts a sequence, what the block held does not matter.
        """
        return delta_rule(projected, weights, states, batch)


def with_residual(project: Callable[[Tensor], Tensor]) -> Linear:
    def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = project(x)
        return y if residual is None else y.add_(residual)

    return linear


def route(router_logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The weights of each row's chosen experts in float32, and their numbers: [row, top_k]."""
    weights, chosen = router_logits.softmax(dim=-1, dtype=torch.float32).topk(routing.top_k)
    if routing.renormalise:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights if routing.scales is None else weights * routing.scales[chosen], chosen


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (i, i + rotary_dim / 2) of `heads`, [row, head, head_dim], by its angle."""
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(heads.dtype)


def _attend(
    query: Tensor,
    last_visible: Tensor,
    table: Tensor,
    piece: SequenceSlice,
    kv: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """`query`, [row, head, head_dim], holds the rows of one slice."""
    first = max(piece.start + 1 - options.window, 0) if options.window else 0
    pages = kv[table[first // BLOCK_SIZE : -(-piece.end // BLOCK_SIZE)]]
    visible = slice(skipped := first % BLOCK_SIZE, skipped + piece.end - first)
    keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, visible].to(query.dtype)
    is_plain_causal = piece.start == 0 and not (options.window or options.bidirectional)
    mask = None
    if piece.length > 1 and not is_plain_causal:
        places = torch.arange(first, piece.end, device=query.device)
        mask = places <= last_visible[:, None]
        if options.window:
            mask &= places > places[-piece.length :, None] - options.window
    attended = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        keys[None],
        values[None],
        attn_mask=mask,
        is_causal=is_plain_causal,
        scale=options.scale,
        enable_gqa=True,
    )
    return attended[0].transpose(0, 1)
