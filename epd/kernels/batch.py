"""Where the rows of one forward pass sit in the paged KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epd.params.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive tokens of one sequence. They attend to themselves and to the `start` before."""

    start: int
    length: int
    blocks: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + self.length


class PagedBatch:
    """The segments of a step, whose tokens lie one after another in the rows of its tensors."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        tables = np.zeros((len(segments), max(len(s.blocks) for s in segments)), np.int64)
        for table, segment in zip(tables, segments, strict=True):
            table[: len(segment.blocks)] = segment.blocks
        lengths = [segment.length for segment in segments]
        indices = np.concatenate([np.arange(s.start, s.end, dtype=np.int64) for s in segments])
        owners = np.repeat(np.arange(len(segments), dtype=np.int64), lengths)

        self.tables = torch.from_numpy(tables).to(device)  # [segment, block]
        self.owners = torch.from_numpy(owners).to(device)  # [row]: its segment
        self.indices = torch.from_numpy(indices).to(device)  # [row]: its place in its sequence

    @cached_property
    def slots(self) -> tuple[Tensor, Tensor]:
        """The block, and the place in it, that takes each row's key and value."""
        return self.tables[self.owners, self.indices // BLOCK_SIZE], self.indices % BLOCK_SIZE
