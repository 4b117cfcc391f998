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
            gates = self._queries(weights, ranks, "weight", x.width, gates=True)
            attended = graph.multiply(attended, graph.linear(x, gates, activation="sigmoid"))
        inner = self.heads * self.head_dim
        out = weights.read("o_proj.weight", x.width, inner)[:, ranks.share(inner)]
        return graph.all_reduce(graph.linear(attended, out))

    def project(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        """This rank's queries, keys and values, side by side."""
        biases = self._qkv(weights, graph.ranks, "bias") if self.qkv_bias else ()
        return graph.linear(x, *self._qkv(weights, graph.ranks, "weight", x.width), biases=biases)

    def _qkv(self, weights: Weights, ranks: Ranks, kind: str, *inputs: int) -> list["Tensor"]:
        """This rank's rows of each projection. `kind` is "weight" or "bias"."""
        own, dim = heads_of(self.kv_heads, ranks.rank, ranks.size), self.head_dim
        names = "" if self.kv_source is not None else "kk" if self.values_from_keys else "kv"
        whole = (weights.read(f"{n}_proj.{kind}", self.kv_heads * dim, *inputs) for n in names)
        queries = self._queries(weights, ranks, kind, *inputs)
        return [queries, *(each[own.start * dim : own.stop * dim] for each in whole)]

    def _queries(
        self, weights: Weights, ranks: Ranks, kind: str, *inputs: int, gates: bool = False
    ) -> "Tensor":
        each = (1 + self.output_gate) * self.head_dim
        heads = weights.read(f"q_proj.{kind}", self.heads * each, *inputs)
        by_head = heads.unflatten(0, (self.heads, -1, self.head_dim))
        own: Tensor = by_head[ranks.share(self.heads), int(gates)].flatten(0, 1)
        return own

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
