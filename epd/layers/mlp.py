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

    @property
    def row_parallel(self) -> dict[str, int]:
        return {"mlp.down_proj": self.width}

    def emit(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        return graph.all_reduce(self.emit_share(graph, weights.under("mlp"), x))

    def emit_share(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        """This rank's term of the output."""
        gate, up = (weights.matrix(f"{n}_proj", self.width, x.width) for n in ("gate", "up"))
        own, down = weights.matrix("down_proj", x.width, self.width).input_share(graph.ranks)
        inner = graph.gated_linear(x, gate.rows(own), up.rows(own), self.activation)
        return graph.linear(inner, down)
