"""The language model that every family shares. Each rank holds a share of every matrix."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.reference import Kernels, Linear, Rotation
from epd.models.decoder_config import DecoderConfig, kv_heads_of
from epd.models.ranks import Ranks
from epd.models.weights import Weights


@dataclass(frozen=True, slots=True)
class MediaRows:
    rows: Tensor  # those of a step that are placeholders
    embeddings: Tensor  # [row, embedding_width]


class Decoder:
    def __init__(
        self, config: DecoderConfig, weights: Weights, kernels: Kernels, ranks: Ranks
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.ranks = ranks
        body = weights.under("model.language_model")
        shape = config.vocab_size, config.width
        self._tokens = ranks.share(config.vocab_size)
        table = body.read("embed_tokens.weight", *shape)
        self._table = table[self._tokens].to(kernels.device, kernels.dtype, copy=True)
        self._layers = [
            _Layer(config, body.under(f"layers.{index}"), kernels, ranks)
            for index in range(config.layers)
        ]
        self._norm = kernels.place(body.read("norm.weight", config.width))
        tied = config.tied_embeddings and "lm_head.weight" not in weights
        head = table if tied else weights.read("lm_head.weight", *shape)
        self._head = kernels.linear(head[self._tokens])
        steps = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        self._frequencies = (1.0 / config.rope_theta**steps).to(kernels.device)
        self._axes = torch.tensor(config.mrope_axes or [0], device=kernels.device)

    def __call__(
        self,
        token_ids: Tensor,
        media: MediaRows | None,
        positions: Tensor,
        kv: list[Tensor],
        batch: PagedBatch,
    ) -> Tensor:
        """Run a step's rows through every layer, and store their keys and values.

        `positions` is [row, 1], or with MRoPE [row, 3]. The result is [row, width].
        """
        x = self._embed(token_ids)
        features: list[Tensor] = []
        if media:
            x[media.rows], *features = media.embeddings.to(x.dtype).split(x.shape[1], dim=1)
        if positions.shape[1] > 1:
            positions = positions[:, self._axes]
        angles = (positions * self._frequencies).contiguous()
        rotation = Rotation(angles.cos(), angles.sin())
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            x = layer(x, rotation, layer_kv, batch)
            if media and features:
                x.index_add_(0, media.rows, features.pop(0))
        return x

    def logits(self, x: Tensor) -> Tensor:
        own = self._head(self.kernels.rms_norm(x, self._norm, self.config.norm_eps)).float()
        if self.ranks.size == 1:
            return own
        vocabulary = self.config.vocab_size
        padding = -(-vocabulary // self.ranks.size) - own.shape[1]
        return self.ranks.join(F.pad(own, (0, padding)))[:, :vocabulary]

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return self._table[token_ids].to(self.kernels.compute)
        indices = token_ids - self._tokens.start
        nearest = indices.clamp(0, len(self._table) - 1)
        rows = self._table[nearest].to(self.kernels.compute)
        return self.ranks.sum(rows.masked_fill_((nearest != indices)[:, None], 0))


class _Layer:
    def __init__(
        self, config: DecoderConfig, weights: Weights, kernels: Kernels, ranks: Ranks
    ) -> None:
        self._kernels = kernels
        self._ranks = ranks
        self._eps = config.norm_eps
        self._attention_norm = kernels.place(weights.read("input_layernorm.weight", config.width))
        self._mlp_norm = kernels.place(
            weights.read("post_attention_layernorm.weight", config.width)
        )
        self._load_attention(config, weights.under("self_attn"))
        self._load_mlp(config, weights.under("mlp"))

    def __call__(self, x: Tensor, rotation: Rotation, kv: Tensor, batch: PagedBatch) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(kernels.rms_norm(x, self._attention_norm, self._eps))
        if (gains := self._head_gains) is not None:
            heads = qkv.view(len(qkv), -1, gains.shape[1])[:, : len(gains)]
            torch.mul(F.rms_norm(heads, gains.shape[1:], eps=self._eps), gains, out=heads)
        x = self._add(x, self._out, kernels.paged_attention(qkv, rotation, kv, batch))
        return self._add(x, self._down, self._gated(kernels.rms_norm(x, self._mlp_norm, self._eps)))

    def _add(self, x: Tensor, project: Linear, inputs: Tensor) -> Tensor:
        """Each rank has some of the inputs, and just one brings the residual to the sum."""
        return self._ranks.sum(project(inputs, x if self._ranks.rank == 0 else None))

    def _load_attention(self, config: DecoderConfig, weights: Weights) -> None:
        kernels, ranks, width, dim = self._kernels, self._ranks, config.width, config.head_dim
        kv_heads = kv_heads_of(config.kv_heads, ranks.rank, ranks.size)
        queries = ranks.share(config.heads * dim)
        keys = config.kv_heads * dim, slice(kv_heads.start * dim, kv_heads.stop * dim)
        shares = {"q": (config.heads * dim, queries), "k": keys, "v": keys}

        def fuse(kind: str, *inputs: int) -> Tensor:
            return torch.cat(
                [
                    weights.read(f"{name}_proj.{kind}", outputs, *inputs)[own]
                    for name, (outputs, own) in shares.items()
                ]
            )

        self._qkv = kernels.linear(fuse("weight", width), fuse("bias") if config.qkv_bias else None)
        out = weights.read("o_proj.weight", width, config.heads * dim)
        self._out = kernels.linear(out[:, queries])
        self._head_gains = None  # [query and key head, head_dim]
        if config.qk_norm:
            counts = {"q": config.heads // ranks.size, "k": len(kv_heads)}
            gains = [
                weights.read(f"{k}_norm.weight", dim).expand(n, dim) for k, n in counts.items()
            ]
            self._head_gains = kernels.place(torch.cat(gains))

    def _load_mlp(self, config: DecoderConfig, weights: Weights) -> None:
        shape, own = (config.mlp_width, config.width), self._ranks.share(config.mlp_width)
        self._gated = self._kernels.gated_linear(
            weights.read("gate_proj.weight", *shape)[own],
            weights.read("up_proj.weight", *shape)[own],
        )
        self._down = self._kernels.linear(weights.read("down_proj.weight", *shape[::-1])[:, own])
