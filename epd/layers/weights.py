"""A checkpoint's tensors, read by name and checked for their shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from epd.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.quantized import Quantized, Weight
    from epd.layers.matrix import Matrix

_PLAIN = "bfloat16", "float16", "float32", "float64"


class Format(Protocol):
    """How a checkpoint stores its quantised matrices. See `epd.models.quantization`."""

    tensors: tuple[str, ...]  # all that a module may have
    scales: tuple[str, ...]  # a module is quantised if it has one of these

    def read(self, module: "Weights", outputs: int, inputs: int) -> "Quantized": ...


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors under a prefix. Only what is asked for is read."""

    source: str
    readers: Mapping[str, Callable[[], "Tensor"]]
    prefix: str = ""
    format: Format | None = None

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.readers

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> "Tensor":
        """The tensor, which must have `shape`.

        The tensor maps the file, so a slice of it reads only its own bytes. Copy what you keep.
        """
        return self.read_as(_PLAIN, name, *shape)

    def read_as(self, dtypes: Sequence[str], name: str, *shape: int) -> "Tensor":
        """Like `read`, for a tensor of one of `dtypes`, which are torch's names."""
        tensor = self._map(name)
        if (dtype := _dtype_of(tensor)) not in dtypes:
            raise ModelError(
                f"{self.source}: {self.prefix}{name} is stored as {dtype}, where epd needs "
                f"{' or '.join(dtypes)}. Check the checkpoint's quantization_config and scales."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{self.source}: {self.prefix}{name} has shape {tuple(tensor.shape)}, but the "
                f"config implies {shape}."
            )
        return tensor

    def has_matrix(self, name: str) -> bool:
        return any(full in self for own in self._module_tensors for full in tensor_names(name, own))

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> "Matrix":
        """The linear layer `name`, in whatever format the checkpoint has it."""
        from epd.layers.matrix import Matrix

        weight = self.under(name)._weight(outputs, inputs)
        own_bias = self.read(f"{name}.bias", outputs) if bias else None
        return Matrix.of(weight, own_bias, self.prefix + name)

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool
    ) -> list["Matrix"]:
        """The matrices of `count` experts in one tensor, each [in, out] if `transposed`."""
        from epd.layers.matrix import Matrix

        stacks: dict[str, Tensor] = {}
        for own in self._module_tensors:
            for found in filter(self.__contains__, tensor_names(name, own)):
                stacks[own] = stack = self._map(found)
                if stack.shape[:1] != (count,):
                    raise ModelError(
                        f"{self.source}: {self.prefix}{found} has shape {tuple(stack.shape)}, but "
                        f"the config implies {count} experts."
                    )
                if transposed and stack.dim() == 3:
                    stacks[own] = stack.mT

        def expert(number: int) -> Matrix:
            prefix = f"{self.prefix}{name}[{number}]."
            readers = {prefix + own: partial(s.select, 0, number) for own, s in stacks.items()}
            weight = replace(self, readers=readers, prefix=prefix)._weight(outputs, inputs)
            return Matrix.of(weight, None, self.prefix + name, expert=number)

        return [expert(number) for number in range(count)]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._map(name).shape)

    def dtype(self, name: str) -> str:
        return _dtype_of(self._map(name))

    def affine(self, name: str, outputs: int, *inputs: int) -> tuple["Tensor", "Tensor"]:
        """The weight and bias of a norm or a convolution."""
        return self.read(f"{name}.weight", outputs, *inputs), self.read(f"{name}.bias", outputs)

    @property
    def _module_tensors(self) -> tuple[str, ...]:
        return "weight", *(self.format.tensors if self.format else ())

    def _weight(self, outputs: int, inputs: int) -> "Weight":
        """Of the module that the prefix names."""
        if self.format and any(name in self for name in self.format.scales):
            return self.format.read(self, outputs, inputs)
        return self.read("weight", outputs, inputs)

    def _map(self, name: str) -> "Tensor":
        if name not in self:
            raise ModelError(f"{self.source} has no weight {self.prefix}{name}.")
        return self.readers[self.prefix + name]()


def tensor_names(module: str, tensor: str) -> list[str]:
    """A stack of experts may be a bare tensor `module`, with `module_scale` and so on beside it."""
    bare = [module + tensor.removeprefix("weight")] if tensor.startswith("weight") else []
    return [f"{module}.{tensor}", *bare]


def _dtype_of(tensor: "Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")
