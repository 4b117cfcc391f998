"""What an answer's earlier tokens mean for its next one."""

from collections.abc import Sequence
from copy import copy

import torch

from epd.engine.sampling.guarded_grammar import GuardedMatcher
from epd.engine.sampling.ngrams import NOTHING_BANNED, NgramBan
from epd.engine.sampling.penalties import Penalties, is_penalised
from epd.engine.sampling.scores import SamplingRow
from epd.errors import RequestError
from epd.protocol.messages import Job


class SamplingState:
    """It follows from the tokens alone, so a resumed answer rebuilds it exactly."""

    def __init__(self, job: Job, grammar: GuardedMatcher | None, device: torch.device) -> None:
        self._job = job
        self._grammar = grammar
        self._device = device
        self._output: list[int] = []
        self._penalties: Penalties | None = None  # a request that waits takes no memory for them
        size = job.sampling.no_repeat_ngram_size
        self._ngrams = NgramBan(size, job.prompt.token_ids, device) if size else None

    @property
    def known(self) -> int:
        """The tokens of the sequence that it has been told of."""
        return len(self._job.prompt.token_ids) + len(self._output)

    def copy(self, for_draft: bool = False) -> "SamplingState":
        """A draft's copy shares the list of the output, since copying that would cost O(length)."""
        other = copy(self)
        other._grammar = self._grammar and self._grammar.copy()
        other._output = self._output if for_draft else list(self._output)
        other._penalties = self._penalties and self._penalties.copy(for_draft)
        other._ngrams = self._ngrams and self._ngrams.copy(for_draft)
        return other

    def rows(
        self, new: Sequence[int], drafts: Sequence[int], choices: Sequence[int]
    ) -> list[SamplingRow]:
        """Take in `new` tokens. Returns a row for each choice, and then one after each draft.

        Raises RequestError if the grammar cannot go on.
        """
        rows = self._advance(new, choices)
        if not drafts:
            return rows
        length, ahead = len(self._output), self.copy(for_draft=True)
        try:
            for draft in drafts:
                rows += ahead._advance([draft], choices)
                # That row keeps its penalties, so the next draft is counted in a copy.
                ahead._penalties = ahead._penalties and ahead._penalties.copy(for_draft=True)
        except RequestError:
            pass  # no token can follow this draft, so the step ends before it
        finally:
            del self._output[length:]
        return rows

    def rows_ahead(
        self, ahead: Sequence[int], drafts: Sequence[int], choices: Sequence[int]
    ) -> list[SamplingRow]:
        """As `rows`, for a draft model: the state does not take in the tokens `ahead`."""
        length = len(self._output)
        try:
            return self.copy(for_draft=True).rows(ahead, drafts, choices)
        finally:
            del self._output[length:]

    def forced(self, new: Sequence[int], drafts: Sequence[int]) -> list[int]:
        """The only tokens that the grammar allows after the answer's `new` tokens and `drafts`."""
        if not self._grammar:
            return []
        length = len(self._output)
        self._output += new  # a joined list would cost O(length)
        try:
            return self._grammar.forced(self._output, drafts)
        finally:
            del self._output[length:]

    def _advance(self, new: Sequence[int], choices: Sequence[int]) -> list[SamplingRow]:
        sampling = self._job.sampling
        if self._penalties is None and is_penalised(sampling):
            self._penalties = Penalties(sampling, self._job.prompt.token_ids, self._device)
        if self._penalties:
            self._penalties.add(new)
        if self._ngrams:
            self._ngrams.add(new)
        self._output += new
        allowed = self._grammar.allowed(self._output) if self._grammar else None
        position = len(self._output)
        banned = self._ngrams.banned if self._ngrams else NOTHING_BANNED
        return [
            SamplingRow(sampling, c, position, self._penalties, allowed, banned) for c in choices
        ]
