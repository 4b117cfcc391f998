"""Read tensors by name from a checkpoint's safetensors files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from epd.errors import ModelError
from epd.models.family import Family


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors under a prefix. Only what is asked for is read."""

    source: str
    readers: Mapping[str, Callable[[], Tensor]]
    prefix: str = ""

    @staticmethod
    def of(family: Family) -> "Weights":
        files = family.checkpoint.weight_files
        return Weights.named(family, {n: partial(_read, path, n) for n, path in files.items()})

    @staticmethod
    def named(family: Family, readers: Mapping[str, Callable[[], Tensor]]) -> "Weights":
        """However the names are spelled, they are found under epd's. The longest start wins."""
        starts = sorted(family.renames, key=len, reverse=True)

        def rename(name: str) -> str:
            start = next((start for start in starts if name.startswith(start)), None)
            return family.renames[start] + name.removeprefix(start) if start else name

        return Weights(family.checkpoint.name, {rename(n): read for n, read in readers.items()})

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.readers

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor, which must have `shape`.

        It maps the file: a slice of it reads only those bytes, and what is kept must be a copy.
        """
        if name not in self:
            raise ModelError(f"{self.source} has no weight {self.prefix}{name}.")
        tensor = self.readers[self.prefix + name]()
        if tensor.shape != shape:
            raise ModelError(
                f"{self.source}: {self.prefix}{name} has shape {tuple(tensor.shape)}, but the "
                f"config implies {shape}."
            )
        return tensor

    def affine(self, name: str, outputs: int, *inputs: int) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias."""
        return self.read(f"{name}.weight", outputs, *inputs), self.read(f"{name}.bias", outputs)


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
