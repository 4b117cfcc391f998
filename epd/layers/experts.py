"""A mixture of experts, as a feed-forward."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.mlp import Mlp
from epd.layers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import Value
    from epd.kernels.reference import Activation
    from epd.layers.graph import Graph
    from epd.layers.matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each tensor-parallel rank holds a share of every expert's inner values.

    So the ranks have equal work, whichever experts a step routes to.
    """

    count: int
    top_k: int
    width: int  # each expert's inner one
    activation: "Activation" = "silu"
    renormalise: bool = True  # whether the chosen experts' weights add up to 1
    shared: Mlp | None = None  # an expert that every token takes, under a sigmoid gate

    @property
    def row_parallel(self) -> dict[str, int]:
        shared = {"mlp.shared_expert.down_proj": self.shared.width} if self.shared else {}
        return self.row_parallel_under("mlp.experts") | shared

    def row_parallel_under(self, name: str) -> dict[str, int]:
        """The routed experts' down projections: as a stack, and the first under its own name."""
        return dict.fromkeys((f"{name}.down_proj", f"{name}.0.down_proj"), self.width)

    def emit(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        weights = weights.under("mlp")
        router_logits = graph.linear(x, weights.matrix("gate", self.count, x.width))
        out = self.emit_share(graph, weights.under("experts"), x, router_logits)
        if self.shared:
            gate = weights.matrix("shared_expert_gate", 1, x.width)
            shared = self.shared.emit_share(graph, weights.under("shared_expert"), x)
            out = graph.add(
                out, graph.multiply(shared, graph.linear(x, gate, activation="sigmoid"))
            )
        return graph.all_reduce(out)

    def emit_share(
        self,
        graph: "Graph",
        weights: Weights,
        x: "Value",
        router_logits: "Value",
        scales: "Tensor | None" = None,
    ) -> "Value":
        """This rank's term of the routed experts' output. `scales` has a factor for each expert."""
        from epd.kernels.ops import Routing
        from epd.kernels.reference import ExpertWeights

        experts = []
        for gate, up, whole_down in self._matrices(weights, x.width):
            own, down = whole_down.input_share(graph.ranks)
            experts.append(ExpertWeights(gate.rows(own).weight, up.rows(own).weight, down.weight))
        routing = Routing(top_k=self.top_k, renormalise=self.renormalise, scales=scales)
        return graph.experts(x, router_logits, experts, self.activation, routing)

    def _matrices(self, weights: Weights, outer: int) -> list[tuple["Matrix", ...]]:
        """Each expert's gate, up and down, as [out, in].

        Checkpoints give each expert its own names, or stack all experts, perhaps as [in, out].
        """
        count, inner = self.count, self.width
        if not weights.has_matrix("gate_up_proj"):
            shapes = {"gate": (inner, outer), "up": (inner, outer), "down": (outer, inner)}
            return [
                tuple(weights.matrix(f"{n}.{name}_proj", *s) for name, s in shapes.items())
                for n in range(count)
            ]
        # A square stack hides whether it is transposed, but the two are never both square.
        shapes_found = [weights.shape(n)[1:] for n in ("gate_up_proj", "down_proj") if n in weights]
        transposed = shapes_found == [(outer, 2 * inner), (inner, outer)]
        gate_ups = weights.stacked("gate_up_proj", count, 2 * inner, outer, transposed)
        downs = weights.stacked("down_proj", count, outer, inner, transposed)
        each = zip(gate_ups, downs, strict=True)
        return [(*gate_up.split([inner, inner]), down) for gate_up, down in each]
