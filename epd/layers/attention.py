"""Softmax attention with grouped queries, as a mixer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.caches import PagedKv, SharedKv, heads_of
from epd.layers.norm import RmsNorm
from epd.layers.ranks import Ranks
from epd.layers.rope import Rope
from epd.layers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import CacheLayer, Value
    from epd.layers.graph import Graph
    from epd.layers.matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Each tensor-parallel rank computes an equal share of the heads."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    window: int | None = None  # how many of the latest tokens a token sees, counting itself
    bidirectional: bool = False  # whether an image's tokens also see the rest of their image
    kv_source: int | None = None  # an earlier layer whose keys and values it reads
    qkv_bias: bool = False
    qk_norm: RmsNorm | None = None  # on each query and key head
    value_norm: bool = False  # the same norm without a weight, on each value head
    values_from_keys: bool = False  # `k_proj` gives the values too
    output_gate: bool = False  # `q_proj` has a sigmoid gate after each head's query

    @property
    def cache(self) -> PagedKv | SharedKv:
        if self.kv_source is not None:
            return SharedKv(self.kv_source)
        return PagedKv(self.kv_heads, self.head_dim, self.window)

    @property
    def row_parallel(self) -> dict[str, int]:
        return {"self_attn.o_proj": self.heads * self.head_dim}

    def splits_over(self, ranks: int) -> bool:
        """Every rank needs equally many heads, and whole KV heads or a copy of just one."""
        return self.heads % ranks == 0 and (
            self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        )

    def emit(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        weights, ranks = weights.under("self_attn"), graph.ranks
        attended = graph.attention(
            self.project(graph, weights, x),
            self.rope,
            cache,
            self.heads // ranks.size,
            self.head_dim,
            self._gains(weights, ranks),
            eps=self.qk_norm.eps if self.qk_norm else 0.0,
            scale=self.scale,
            window=self.window,
            bidirectional=self.bidirectional,
            stores=self.kv_source is None,
        )
        if self.output_gate:
            gates = self._queries(weights, ranks, x.width, gates=True)
            attended = graph.multiply(attended, graph.linear(x, gates, activation="sigmoid"))
        out = weights.matrix("o_proj", x.width, self.heads * self.head_dim)
        return graph.row_parallel_linear(attended, out)

    def project(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        """This rank's queries, keys and values, side by side."""
        ranks, dim = graph.ranks, self.head_dim
        own = heads_of(self.kv_heads, ranks.rank, ranks.size)
        names = "" if self.kv_source is not None else "kk" if self.values_from_keys else "kv"
        shape = self.kv_heads * dim, x.width
        whole = (weights.matrix(f"{name}_proj", *shape, self.qkv_bias) for name in names)
        keys_and_values = (each.rows(slice(own.start * dim, own.stop * dim)) for each in whole)
        return graph.linear(x, self._queries(weights, ranks, x.width), *keys_and_values)

    def _queries(
        self, weights: Weights, ranks: Ranks, inputs: int, gates: bool = False
    ) -> "Matrix":
        import torch

        outputs = self.heads * (1 + self.output_gate) * self.head_dim
        whole = weights.matrix("q_proj", outputs, inputs, self.qkv_bias)
        if not self.output_gate:
            return whole.rows(ranks.share(outputs))
        by_head = torch.arange(outputs).view(self.heads, 2, self.head_dim)
        return whole.rows(by_head[ranks.share(self.heads), int(gates)].flatten())

    def _gains(self, weights: Weights, ranks: Ranks) -> list["Tensor"]:
        """The norms' weights, [head, head_dim]: for this rank's queries, keys and values."""
        if not (norm := self.qk_norm):
            return []
        dim, kv_heads = self.head_dim, len(heads_of(self.kv_heads, ranks.rank, ranks.size))
        gains = [norm.gain(weights, "q_norm", dim).expand(self.heads // ranks.size, dim)]
        if self.kv_source is None:
            gains.append(norm.gain(weights, "k_norm", dim).expand(kv_heads, dim))
            gains += [gains[0].new_ones(kv_heads, dim)] * self.value_norm
        return gains
