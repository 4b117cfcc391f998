"""The RMS norm."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import Value
    from epd.layers.graph import Graph


@dataclass(frozen=True, slots=True)
class RmsNorm:
    eps: float
    offset: float = 0.0  # 1 for the models that multiply by 1 + weight

    def gain(self, weights: Weights, name: str, width: int) -> "Tensor":
        """What the normalised values are multiplied by."""
        return weights.read(f"{name}.weight", width).float() + self.offset

    def emit(self, graph: "Graph", weights: Weights, name: str, x: "Value") -> "Value":
        return graph.norm(x, self.gain(weights, name, x.width), self.eps)
