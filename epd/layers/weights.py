"""A checkpoint's tensors, read by name and checked for their shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from epd.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

    from epd.layers.matrix import Matrix


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors under a prefix. Only what is asked for is read."""

    source: str
    readers: Mapping[str, Callable[[], "Tensor"]]
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.readers

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> "Tensor":
        """The tensor, which must have `shape`.

        The tensor maps the file, so a slice of it reads only its own bytes. Copy what you keep.
        """
        tensor = self._map(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{self.source}: {self.prefix}{name} has shape {tuple(tensor.shape)}, but the "
                f"config implies {shape}."
            )
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> "Matrix":
        """The linear layer `name`, in whatever format the checkpoint has it."""
        from epd.layers.matrix import Matrix

        weight = self.read(f"{name}.weight", outputs, inputs)
        own_bias = self.read(f"{name}.bias", outputs) if bias else None
        return Matrix.of(weight, own_bias, self.prefix + name)

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool
    ) -> list["Matrix"]:
        """The matrices of `count` experts in one tensor, each [in, out] if `transposed`."""
        from epd.layers.matrix import Matrix

        shape = (inputs, outputs) if transposed else (outputs, inputs)
        stack = self.read(name, count, *shape)
        each = stack.mT if transposed else stack
        return [Matrix.of(each[n], None, self.prefix + name, expert=n) for n in range(count)]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._map(name).shape)

    def affine(self, name: str, outputs: int, *inputs: int) -> tuple["Tensor", "Tensor"]:
        """The weight and bias of a norm or a convolution."""
        return self.read(f"{name}.weight", outputs, *inputs), self.read(f"{name}.bias", outputs)

    def _map(self, name: str) -> "Tensor":
        if name not in self:
            raise ModelError(f"{self.source} has no weight {self.prefix}{name}.")
        return self.readers[self.prefix + name]()
