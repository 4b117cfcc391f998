"""Rotary position embeddings, and the ways in which they are stretched to longer contexts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class LinearScaling:
    """Every pair turns `factor` times more slowly."""

    factor: float

    def slowed(self, frequencies: "Tensor", rope: "Rope") -> "Tensor":
        """For each pair, how far it goes from its own frequency (0) to the slower one (1)."""
        return frequencies.new_ones(len(frequencies))


@dataclass(frozen=True, slots=True)
class Llama3Scaling(LinearScaling):
    """Pairs that make few turns within the original context are slowed, and fast ones are not."""

    original_context: int
    low_turns: float
    high_turns: float

    def slowed(self, frequencies: "Tensor", rope: "Rope") -> "Tensor":
        turns = frequencies * (self.original_context / (2 * math.pi))
        return ((self.high_turns - turns) / (self.high_turns - self.low_turns)).clamp(0, 1)


@dataclass(frozen=True, slots=True)
class YarnScaling(LinearScaling):
    """Like Llama 3's, but the ramp is linear in the pair's number and not in its turns."""

    original_context: int
    low_turns: float
    high_turns: float
    truncate: bool = True  # whether the ramp starts and ends on whole pairs

    def slowed(self, frequencies: "Tensor", rope: "Rope") -> "Tensor":
        def pair_with(turns: float) -> float:
            return (
                rope.dim / 2 * math.log(self.original_context / (2 * math.pi * turns), rope.theta)
            )

        start, end = pair_with(self.high_turns), pair_with(self.low_turns)
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, rope.dim - 1)
        pairs = frequencies.new_tensor(range(len(frequencies)))
        return ((pairs - start) / (end - start or 1e-3)).clamp(0, 1)


@dataclass(frozen=True, slots=True)
class Rope:
    dim: int  # the leading values of a head that are rotated, in pairs (i, i + dim / 2)
    theta: float
    scaling: LinearScaling | None = None
    attention_factor: float = 1.0  # on queries and keys alike
    axes: tuple[int, ...] | None = None  # with MRoPE: for each pair, 0 time, 1 row or 2 column
    turning_pairs: int | None = None  # if set, only this many of the fastest pairs are rotated

    @property
    def scaled_context(self) -> int:
        """The context that YaRN stretches to, which configs often leave unsaid. Otherwise 0."""
        yarn = self.scaling
        return int(yarn.original_context * yarn.factor) if isinstance(yarn, YarnScaling) else 0

    def frequencies(self) -> "Tensor":
        """Radians a token for each pair. In float32, as the models were trained."""
        import torch

        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim
        frequencies: Tensor = 1.0 / self.theta**exponents
        if self.scaling:
            share = self.scaling.slowed(frequencies, self)
            frequencies = frequencies / self.scaling.factor * share + frequencies * (1 - share)
        if self.turning_pairs is not None:
            frequencies[self.turning_pairs :] = 0
        return frequencies
