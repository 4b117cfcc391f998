"""What the sources of drafts that run a model have in common.

A draft model draws with the request's own seed, penalties and grammar, so it mostly draws the token
that the decoder will.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from epd.engine.batch import accepted
from epd.engine.request import Sequence
from epd.engine.sampling.sampler import SamplerOutput
from epd.engine.sampling.scores import SamplingRow
from epd.engine.sampling.state import SamplingState
from epd.engine.scheduler import Chunk
from epd.errors import RequestError
from epd.kernels.draw import Draw


class Drawn(NamedTuple):
    token: int
    confidence: float  # the highest probability that the draft model gave any token there


@dataclass(eq=False, slots=True)
class Branch:
    """A sequence as it would go on if its drafts were accepted."""

    room: Chunk  # from `Scheduler.reserve`
    state: SamplingState  # the sequence's own, which drafts leave as it is
    drawn: list[int] = field(default_factory=list)  # by the draft model, so far
    guesses: list[int] = field(default_factory=list)  # after those, for the next pass to check

    def sampling_rows(self) -> list[SamplingRow]:
        """For the next token and after each guess. Fewer if the grammar cannot go on."""
        sequence = self.room.sequence
        ahead = sequence.tokens[self.state.known :] + self.drawn
        try:
            return self.state.rows_ahead(ahead, self.guesses, sequence.choices)
        except RequestError:
            return []


class DraftModel(ABC):
    nbytes: int  # of its own weights and cache
    checks_guesses = False  # whether a pass can take a branch's guesses as further rows

    def is_ready(self, sequence: Sequence) -> bool:
        return True

    def observe(self, kept: Mapping[Chunk, int], hidden: Tensor) -> None:  # noqa: B027
        """A decode step keeps so many rows of each chunk. `hidden` is its last layer's output."""

    @abstractmethod
    def extend(self, branches: list[Branch]) -> list[list[Drawn]]:
        """One forward pass. Each branch gains the guesses that the model agrees with, and a token.

        A branch whose grammar cannot go on gains nothing.
        """


def draw_drafts(branches: list[Branch], logits: Tensor, kernel: Draw) -> list[list[Drawn]]:
    """The end of `DraftModel.extend`. `logits` has a row for each branch and each guess."""
    confidences = logits.softmax(dim=-1).amax(dim=-1).tolist()
    rows: list[SamplingRow] = []
    places = []
    for branch in branches:
        own, sampling = branch.sampling_rows(), branch.room.sequence.request.job.sampling
        places.append(slice(len(rows), len(rows) + len(own)))
        rows += own + [SamplingRow(sampling)] * (1 + len(branch.guesses) - len(own))
    sampled = SamplerOutput(logits, rows, kernel).wait()
    gains = []
    for branch, place in zip(branches, places, strict=True):
        tokens = [each.token for each in accepted(sampled[place], branch.guesses)]
        gains.append(list(map(Drawn, tokens, confidences[place])))
        branch.drawn += tokens
    return gains
