"""The gated MLP, as a feed-forward."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.weights import Weights

if TYPE_CHECKING:
    from epd.kernels.ops import Value
    from epd.kernels.reference import Activation
    from epd.layers.graph import Graph


@dataclass(frozen=True, slots=True)
class Mlp:
    """Each tensor-parallel rank computes a share of the inner values."""

    width: int  # the inner one
    activation: "Activation" = "silu"

    def emit(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        return graph.all_reduce(self.emit_share(graph, weights.under("mlp"), x))

    def emit_share(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        """This rank's term of the output."""
        own = graph.ranks.share(self.width)
        gate = weights.read("gate_proj.weight", self.width, x.width)[own]
        up = weights.read("up_proj.weight", self.width, x.width)[own]
        down = weights.read("down_proj.weight", x.width, self.width)[:, own]
        return graph.linear(graph.gated_linear(x, gate, up, self.activation), down)
