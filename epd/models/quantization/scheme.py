"""What the formats have in common: blocks of values that share a scale."""

from typing import TYPE_CHECKING, Any, NamedTuple

from epd.errors import ModelError
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.quantized import Quantized


class Block(NamedTuple):
    """The part of a matrix that one scale covers. 0 stands for a whole side."""

    rows: int
    columns: int

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of the scales. The last block of a side may be short."""
        return -(-outputs // (self.rows or outputs)), -(-inputs // (self.columns or inputs))

    def group_size(self, inputs: int) -> int:
        return min(self.columns or inputs, inputs)

    def by_row(self, grid: "Tensor", outputs: int, inputs: int) -> "Tensor":
        """A scale or zero for each block, as one for each row and group."""
        grid = grid.reshape(self.grid(outputs, inputs))
        if self.rows == 1:
            return grid
        return grid.repeat_interleave(self.rows or outputs, dim=0)[:outputs]


PER_TENSOR, PER_CHANNEL = Block(0, 0), Block(1, 0)


class Scheme:
    """A checkpoint's `quantization_config`. The constructor refuses what epd cannot serve.

    A module's own tensors say whether it is quantised, and in which of the config's ways. The
    config's lists of modules do not: they use the names of the transformers version that wrote it.
    """

    names: tuple[str, ...]  # what `--quantization` may call it, the usual name first
    tensors: tuple[str, ...]  # all that a module may have
    scales: tuple[str, ...]  # a module is quantised if it has one of these
    blocks: list[Block]
    block_key = "group_size"  # the key of the config that sets `blocks`

    def __init__(self, settings: Settings) -> None:
        self.source = settings.source

    def read(self, module: Weights, outputs: int, inputs: int) -> "Quantized":
        raise NotImplementedError

    def block_of(
        self, module: Weights, name: str, outputs: int, inputs: int, transposed: bool = False
    ) -> Block:
        """The block that the shape of the scales `name` fits."""
        shape = module.shape(name)
        found = (*(shape[::-1] if transposed else shape), 1, 1)[: max(len(shape), 2)]
        fitting = [block for block in self.blocks if block.grid(outputs, inputs) == found]
        whole = [block for block in fitting if inputs % block.group_size(inputs) == 0]
        fitting = whole or fitting
        if len({(b.group_size(inputs), min(b.rows or outputs, outputs)) for b in fitting}) != 1:
            raise ModelError(
                f"{module.source}: {module.prefix}{name} has shape {shape}. For a matrix of "
                f"{outputs} x {inputs}, that fits {'more than one' if fitting else 'no'} "
                f"{self.block_key} of quantization_config."
            )
        return fitting[0]


def one_of(settings: Settings, key: str, *supported: Any) -> Any:
    """The key's value, in lower case if it is a word. The error lists what would work."""
    value = settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ModelError(
            f"{settings.source} sets {key} to {value!r}, which epd does not support. "
            f"Supported: {', '.join(map(str, supported))}."
        )
    return value


def group_block(settings: Settings, key: str = "group_size") -> Block:
    size = settings[key]
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise ModelError(f"{settings.source}: {key} is {size!r}, and must be positive or -1.")
    return Block(1, max(size, 0))


def square_block(settings: Settings, key: str) -> Block:
    sides = settings[key]
    if isinstance(sides, str):  # compressed-tensors once wrote "128x128"
        sides = [int(side) if side.isdecimal() else side for side in sides.split("x")]
    match sides:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Block(rows, columns)
    raise ModelError(f"{settings.source}: {key} is {sides!r}, and must be two positive integers.")
