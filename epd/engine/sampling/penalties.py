"""The repetition, presence and frequency penalties, from counts that stay on the device."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from copy import copy
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from epd.engine.sampling.indexing import repeat_each
from epd.kernels.device import upload
from epd.protocol.sampling import Sampling


def is_penalised(sampling: Sampling) -> bool:
    return sampling.repetition_penalty != 1 or _uses_counts(sampling)


def _uses_counts(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty)


class Penalties:
    """One answer's table of the tokens to penalise. The host knows only each token's place."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], device: torch.device) -> None:
        self._sampling = sampling
        seen = sorted(set(prompt)) if sampling.repetition_penalty != 1 else []
        self._places = ChainMap({}, {token: place for place, token in enumerate(seen)})
        self.size = len(seen)  # the places in use
        # [place, 2]: a token, and how often the answer has it. Unused places are zero.
        self._table = upload(np.stack([seen, np.zeros(self.size)], axis=1), device)
        self._unsent: list[tuple[int, int, int]] = []  # a place, and what to add to its two values
        self._is_draft = False

    def add(self, tokens: Sequence[int]) -> None:
        """Count further tokens of the output. They reach the device with the next `apply`."""
        for token in tokens:
            if (place := self._places.get(token)) is not None:
                self._unsent.append((place, 0, 1))
            else:
                self._unsent.append((self.size, token, 1))
                self._places[token] = self.size
                self.size += 1

    def copy(self, for_draft: bool) -> "Penalties":
        """A draft's copy costs O(1). It is valid for one `apply`, and not after its original's."""
        other = copy(self)
        other._unsent, other._is_draft = list(self._unsent), for_draft
        if for_draft:
            other._places = self._places.new_child()
        else:
            other._places, other._table = self._places.copy(), self._table.clone()
        return other

    @staticmethod
    def apply(logits: Tensor, by_row: Sequence["Penalties | None"]) -> None:
        """In place. All rows share the same few operators, and only new tokens are uploaded."""
        active = {row: each for row, each in enumerate(by_row) if each and each.size}
        if not active:
            return
        tables, device = list(active.values()), logits.device
        entries = Penalties._read(tables)
        rows = repeat_each(list(active), [each.size for each in tables], device)
        cells = torch.add(entries[:, 0], rows, alpha=logits.shape[1])  # in the flattened logits

        def by_entry(setting: Callable[[Sampling], float]) -> Tensor:
            values = [setting(each._sampling) if each else 0 for each in by_row]
            return upload(values, device, np.float32).index_select(0, rows)

        scores = logits.take(cells)
        if any(each._sampling.repetition_penalty != 1 for each in tables):
            factors = by_entry(lambda sampling: sampling.repetition_penalty)
            scores = torch.where(scores > 0, scores / factors, scores * factors)
        if any(_uses_counts(each._sampling) for each in tables):
            counts = entries[:, 1].float()
            scores -= by_entry(lambda sampling: sampling.frequency_penalty).mul_(counts)
            is_present = counts.clamp_(max=1)
            scores -= by_entry(lambda sampling: sampling.presence_penalty).mul_(is_present)
        logits.put_(cells, scores)

    @staticmethod
    def _read(tables: Sequence["Penalties"]) -> Tensor:
        """The tables one after another, brought up to date. A draft changes only the result."""
        for each in tables:
            if each.size > len(each._table):
                each._table = F.pad(each._table, (0, 0, 0, each.size))
        sizes = [each.size for each in tables]
        stored = [each._table[: each.size] for each in tables]
        is_in_place = len(tables) == 1 and not tables[0]._is_draft
        joined = stored[0] if is_in_place else torch.cat(stored)
        changes = [
            (start + place, token, count)
            for start, each in zip(accumulate(sizes, initial=0), tables, strict=False)
            for place, token, count in each._unsent
        ]
        if not changes:
            return joined
        sent = upload(changes, joined.device)
        joined.index_add_(0, sent[:, 0], sent[:, 1:])
        kept = [n for n, each in enumerate(tables) if not each._is_draft]
        if kept and not is_in_place:
            parts = joined.split(sizes)
            torch._foreach_copy_([stored[n] for n in kept], [parts[n] for n in kept])
        for each in tables:
            each._unsent.clear()
        return joined
