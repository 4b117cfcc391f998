"""Decode steps of fixed shapes over fixed buffers, which a GPU replays without Python."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.kernels.batch import PagedBatch, SequenceSlice, tables_of
from epd.kernels.device import upload
from epd.models.decoder import Decoder

# Runs a function to record what it does on the device. The result does just that again: on the same
# memory, and with the Python values of that time.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

_MOST_ROWS = 512  # beyond this a step takes far longer than its launches


def buckets(rows: int) -> list[int]:
    """The batch sizes to capture for steps of up to `rows`, smallest first."""
    rows = min(rows, _MOST_ROWS)
    sizes = 1, 2, 4, *range(8, 128, 8), *range(128, rows, 32)
    return [*(size for size in sizes if size < rows), rows]


@dataclass(frozen=True, slots=True)
class Graphs:
    capture: Capture
    sizes: Sequence[int]  # smallest first
    table_width: int  # the most blocks of one sequence


class CudaGraphRunner:
    """A step is padded to the next size with rows that write to `spare`, which is no one's."""

    def __init__(self, decoder: Decoder, kv: list[Tensor], spare: int, graphs: Graphs) -> None:
        config, self.most = decoder.config, graphs.sizes[-1]
        self._decoder = decoder
        self._kv = kv
        self._sizes = graphs.sizes
        self._device = device = decoder.kernels.device
        self._padding = SequenceSlice(0, 1, [spare])
        self._segments = [self._padding] * self.most
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        self._token_ids = zeros(self.most)
        self._places = zeros(4 if config.mrope_axes else 1, self.most)  # index, and MRoPE's axes
        self._tables = zeros(self.most, graphs.table_width).fill_(spare)
        self._owners = torch.arange(self.most, device=device)
        self._logits = zeros(self.most, config.vocab_size, dtype=torch.float32)
        # The largest first: the others then fit into the memory that it used.
        self._replays = {n: graphs.capture(partial(self._step, n)) for n in reversed(graphs.sizes)}

    def __call__(
        self,
        slices: Sequence[SequenceSlice],
        token_ids: Tensor,
        positions: NDArray[np.int64] | None,
    ) -> Tensor:
        """The logits of `slices`, which have a token each. The next call overwrites them."""
        count = len(slices)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._segments = [*slices, *[self._padding] * (size - count)]
        places = np.zeros(self._places.shape, np.int64)
        places[:, :count] = [piece.start for piece in slices]
        if positions is not None:
            places[1:, :count] = positions.T
        tables = tables_of(self._segments)
        # What earlier steps left beyond these is not read, or is a valid token for a padding row.
        self._tables[:size, : tables.shape[1]] = upload(tables, self._device)
        self._places.copy_(upload(places, self._device))
        self._token_ids[:count] = token_ids
        self._replays[size]()
        return self._logits[:count]

    def _step(self, size: int) -> None:
        places = self._places[:, :size]
        batch = PagedBatch(
            self._segments[:size],
            self._device,
            (self._tables[:size], self._owners[:size], places[0]),
        )
        x = self._decoder(self._token_ids[:size], None, places[-3:].T, self._kv, batch)
        self._logits[:size] = self._decoder.logits(x)
