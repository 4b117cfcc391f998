"""The repetition, presence and frequency penalties, at a cost that does not grow with length."""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from epd.kernels.device import upload
from epd.protocol.sampling import Sampling


class Penalties:
    """One answer's history, as vectors over the vocabulary that lie on the device."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], vocabulary: int, device: torch.device
    ) -> None:
        self._sampling = sampling
        self._device = device
        self._factors: Tensor | None = None  # the penalty for each token seen, and 1 for the rest
        self._counts: Tensor | None = None  # of each token in the output
        if sampling.repetition_penalty != 1:
            self._factors = torch.ones(vocabulary, device=device)
            self._factors.index_fill_(0, upload(prompt, device), sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts = torch.zeros(vocabulary, device=device)

    def add(self, tokens: Sequence[int]) -> None:
        """Count further tokens of the output."""
        if not tokens or (self._factors is None and self._counts is None):
            return
        indices = upload(tokens, self._device)
        if self._factors is not None:
            self._factors.index_fill_(0, indices, self._sampling.repetition_penalty)
        if self._counts is not None:
            self._counts.index_add_(0, indices, self._counts.new_ones(len(tokens)))

    def copy(self) -> "Penalties":
        other = copy(self)
        other._factors = None if self._factors is None else self._factors.clone()
        other._counts = None if self._counts is None else self._counts.clone()
        return other

    def apply(self, logits: Tensor, row: int) -> None:
        sampling = self._sampling
        if self._factors is not None:
            # A positive score is divided and a negative one multiplied. That is the worse result.
            worse = torch.minimum if sampling.repetition_penalty > 1 else torch.maximum
            scores = logits[row]
            worse(scores / self._factors, scores * self._factors, out=scores)
        if self._counts is not None:
            logits[row].sub_(self._counts * sampling.frequency_penalty)
            logits[row].sub_(self._counts.clamp(max=1).mul_(sampling.presence_penalty))
