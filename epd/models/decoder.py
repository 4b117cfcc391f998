"""The language model that every family shares. Each rank holds a share of every matrix."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.reference import Kernels, LayerWeights, Linear, Rotation
from epd.layers.ranks import Ranks
from epd.layers.weights import Weights
from epd.models.decoder_config import DecoderConfig, kv_heads_of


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
        table = body.read("embed_tokens.weight", *shape)[self._tokens]
        self._last_row = len(table) - 1
        if config.tied_embeddings and "lm_head.weight" not in weights:
            self._lookup, self._head = kernels.tied(table)
        else:
            self._lookup = kernels.lookup(table)
            self._head = kernels.linear(weights.read("lm_head.weight", *shape)[self._tokens])
        self._layers = [
            _load_layer(config, body.under(f"layers.{index}"), kernels, ranks)
            for index in range(config.layers)
        ]
        self._stack = None  # ranks must meet within each layer
        if ranks.size == 1:
            self._stack = kernels.stack(
                self._layers, config.heads, config.head_dim, config.norm_eps
            )
        self._norm = kernels.place(body.read("norm.weight", config.width))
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
        if self._stack and not features:
            return self._stack(x, rotation, kv, batch)
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            x = self._run(layer, x, rotation, layer_kv, batch)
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
            return self._lookup(token_ids)
        indices = token_ids - self._tokens.start
        nearest = indices.clamp(0, self._last_row)
        return self.ranks.sum(self._lookup(nearest).masked_fill_((nearest != indices)[:, None], 0))

    def _run(
        self, layer: LayerWeights, x: Tensor, rotation: Rotation, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        kernels, eps = self.kernels, self.config.norm_eps
        qkv = layer.qkv(kernels.rms_norm(x, layer.attention_norm, eps))
        if layer.head_gains is None:
            attended = kernels.paged_attention(qkv, rotation, kv, batch)
        else:
            attended = kernels.normed_attention(qkv, layer.head_gains, eps, rotation, kv, batch)
        x = self._add(x, layer.out, attended)
        return self._add(x, layer.down, layer.gated(kernels.rms_norm(x, layer.mlp_norm, eps)))

    def _add(self, x: Tensor, project: Linear, inputs: Tensor) -> Tensor:
        """Each rank has some of the inputs, and just one brings the residual to the sum."""
        return self.ranks.sum(project(inputs, x if self.ranks.rank == 0 else None))


def _load_layer(
    config: DecoderConfig, weights: Weights, kernels: Kernels, ranks: Ranks
) -> LayerWeights:
    attention, mlp = weights.under("self_attn"), weights.under("mlp")
    width, dim = config.width, config.head_dim
    kv_heads = kv_heads_of(config.kv_heads, ranks.rank, ranks.size)
    queries, inner = ranks.share(config.heads * dim), ranks.share(config.mlp_width)
    keys = config.kv_heads * dim, slice(kv_heads.start * dim, kv_heads.stop * dim)
    shares = {"q": (config.heads * dim, queries), "k": keys, "v": keys}

    def fuse(kind: str, *inputs: int) -> Tensor:
        return torch.cat(
            [
                attention.read(f"{name}_proj.{kind}", outputs, *inputs)[own]
                for name, (outputs, own) in shares.items()
            ]
        )

    def head_gains() -> Tensor:
        counts = {"q": config.heads // ranks.size, "k": len(kv_heads)}
        gains = [attention.read(f"{k}_norm.weight", dim).expand(n, dim) for k, n in counts.items()]
        return kernels.place(torch.cat(gains))

    return LayerWeights(
        attention_norm=kernels.place(weights.read("input_layernorm.weight", width)),
        qkv=kernels.linear(fuse("weight", width), fuse("bias") if config.qkv_bias else None),
        head_gains=head_gains() if config.qk_norm else None,
        out=kernels.linear(attention.read("o_proj.weight", width, config.heads * dim)[:, queries]),
        mlp_norm=kernels.place(weights.read("post_attention_layernorm.weight", width)),
        gated=kernels.gated_linear(
            mlp.read("gate_proj.weight", config.mlp_width, width)[inner],
            mlp.read("up_proj.weight", config.mlp_width, width)[inner],
        ),
        down=kernels.linear(mlp.read("down_proj.weight", width, config.mlp_width)[:, inner]),
    )
