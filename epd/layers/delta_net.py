"""Gated DeltaNet, as a mixer: linear attention with a state of fixed size in place of KV."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.caches import RecurrentState
from epd.layers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import CacheLayer, Value
    from epd.layers.graph import Graph


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Each tensor-parallel rank computes an equal share of the key heads, and their value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float

    bidirectional = False

    @property
    def cache(self) -> RecurrentState:
        """`Kernels.delta_rule` gives the layout."""
        values = self.value_heads // self.key_heads * self.value_dim
        history = (self.conv_width - 1) * (2 * self.key_dim + values)
        return RecurrentState(self.key_heads, self.key_dim * values + history)

    @property
    def row_parallel(self) -> dict[str, int]:
        return {"linear_attn.out_proj": self.value_heads * self.value_dim}

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def emit(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        import torch

        from epd.kernels.ops import DeltaRuleWeights

        weights, ranks = weights.under("linear_attn"), graph.ranks
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim

        def own(name: str, outputs: list[int], *inputs: int) -> list["Tensor"]:
            """Split a weight into parts of `outputs` rows, and take this rank's share of each."""
            parts = weights.read(name, sum(outputs), *inputs).split(outputs)
            return [part[ranks.share(len(part))] for part in parts]

        projections = [
            *weights.matrix("in_proj_qkv", 2 * keys + values, x.width).split([keys, keys, values]),
            weights.matrix("in_proj_z", values, x.width),
            weights.matrix("in_proj_b", self.value_heads, x.width),
            weights.matrix("in_proj_a", self.value_heads, x.width),
        ]
        projected = graph.linear(x, *(each.rows(ranks.share(each.outputs)) for each in projections))
        rule = DeltaRuleWeights(
            key_heads=self.key_heads // ranks.size,
            value_heads=self.value_heads // ranks.size,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            conv=torch.cat(own("conv1d.weight", [keys, keys, values], 1, self.conv_width))[:, 0].T,
            decay_rate=-own("A_log", [self.value_heads])[0].float().exp(),
            decay_bias=own("dt_bias", [self.value_heads])[0],
            gain=weights.read("norm.weight", self.value_dim),
            eps=self.norm_eps,
        )
        out = weights.matrix("out_proj", x.width, values)
        return graph.row_parallel_linear(graph.delta_rule(projected, cache, rule), out)
