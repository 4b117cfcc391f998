"""A linear layer's weight in any format, which can be divided among ranks and fused with others."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.quantized import Quantized, Weight
from epd.layers.ranks import Ranks

Index = slice | Tensor  # a slice has no step


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """Some rows and columns of one module of the checkpoint.

    `weight[i, j]` is the module's `[rows[i], columns[j]]`. Any further rows or columns are padding.
    """

    module: str  # under the name that epd uses, without `.weight`
    module_shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    weight: Weight
    bias: Tensor | None = None
    expert: int | None = None  # if `module` stacks the matrices of all experts


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """[outputs, inputs]. The outputs of its parts, whose formats may differ, lie side by side."""

    parts: tuple[Part, ...]

    @staticmethod
    def of(
        weight: Weight, bias: Tensor | None = None, module: str = "", expert: int | None = None
    ) -> "Matrix":
        """A whole module."""
        outputs, inputs = weight.shape
        rows, columns = torch.arange(outputs), torch.arange(inputs)
        return Matrix((Part(module, (outputs, inputs), rows, columns, weight, bias, expert),))

    @staticmethod
    def fuse(*matrices: "Matrix") -> "Matrix":
        """One product in place of several that have the same input."""
        return Matrix(tuple(part for matrix in matrices for part in matrix.parts))

    @property
    def outputs(self) -> int:
        return sum(len(part.weight) for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def weight(self) -> Weight:
        """Of a matrix that is not fused."""
        return self._part.weight

    @property
    def bias(self) -> Tensor | None:
        if all(part.bias is None for part in self.parts):
            return None
        each = (torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in self.parts)
        return torch.cat(list(each))

    def rows(self, index: Index) -> "Matrix":
        """These outputs. Take rows and columns before fusing or padding."""
        part = self._part
        bias = None if part.bias is None else part.bias[index]
        return Matrix((replace(part, rows=part.rows[index], weight=part.weight[index], bias=bias),))

    def split(self, outputs: list[int]) -> list["Matrix"]:
        """Runs of so many rows each."""
        starts = [sum(outputs[:n]) for n in range(len(outputs))]
        return [self.rows(slice(at, at + n)) for at, n in zip(starts, outputs, strict=True)]

    def input_share(self, ranks: Ranks) -> tuple[Index, "Matrix"]:
        """The inputs that this rank multiplies, and its columns for them in that order.

        The inputs are a slice, unless the weight has an activation order. Its groups are then
        scattered over the inputs, and a rank takes whole groups, wherever their inputs lie.
        """
        part, own = self._part, ranks.share(self.inputs)
        inputs: Index = own
        weight = part.weight
        if isinstance(weight, Quantized):
            if weight.order is not None:
                inputs = weight.order[own]
            weight = weight.stored_run(own.start, own.stop)
        else:
            weight = weight[:, own]
        return inputs, Matrix((replace(part, columns=part.columns[inputs], weight=weight),))

    @property
    def has_activation_order(self) -> bool:
        return isinstance(self.weight, Quantized) and self.weight.order is not None

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part.weight, Quantized) for part in self.parts)

    def padded(self, outputs: int = 0, inputs: int = 0) -> "Matrix":
        """With so many more rows and columns of zeros. The matrix must not be quantised."""
        part = self._part
        if not isinstance(part.weight, Tensor):
            raise ValueError(f"{part.module} is quantised, and cannot be padded")
        bias = None if part.bias is None else F.pad(part.bias, (0, outputs))
        weight = F.pad(part.weight, (0, inputs, 0, outputs))
        return Matrix((replace(part, weight=weight, bias=bias),))

    @property
    def _part(self) -> Part:
        [part] = self.parts
        return part
