"""Run decode steps as CUDA graphs: with fixed shapes, on fixed buffers, and without Python."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.kernels.batch import PagedBatch, SequenceSlice, tables_of
from epd.kernels.device import upload
from epd.kernels.lora_slots import NO_SLOT
from epd.kernels.ops import Cache
from epd.layers.decoder import Decoder
from epd.layers.graph import ModelInput

# A `Capture` runs a function to record what it does on the device, and returns a function that
# replays the recording. A replay uses the same memory and the same Python values as the recording.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

_MOST_ROWS = 512  # a larger step computes for so long that its launches hardly count


def buckets(rows: int) -> list[int]:
    """The batch sizes to capture for steps of up to `rows`, smallest first."""
    rows = min(rows, _MOST_ROWS)
    sizes = 1, 2, 4, *range(8, 128, 8), *range(128, rows, 32)
    return [*(size for size in sizes if size < rows), rows]


@dataclass(frozen=True, slots=True)
class GraphConfig:
    capture: Capture
    sizes: Sequence[int]  # smallest first
    table_width: int  # the most blocks of one sequence


class CudaGraphRunner:
    """A step is padded to the next captured size.

    Each padding row is the first token of a sequence, so it reads nothing that a pool held. All
    padding rows write to the spare block at the end of each pool.
    """

    def __init__(self, decoder: Decoder, pools: Mapping[str, Tensor], graphs: GraphConfig) -> None:
        config, self.most = decoder.config, graphs.sizes[-1]
        self._decoder = decoder
        self._pools = pools
        self._sizes = graphs.sizes
        self._device = device = decoder.kernels.device
        self._padding = {name: SequenceSlice(0, 1, [len(pool) - 1]) for name, pool in pools.items()}
        self._slices = {name: [padding] * self.most for name, padding in self._padding.items()}
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        self._token_ids = zeros(self.most)
        self._places = zeros(4 if config.uses_mrope else 1, self.most)  # index, and MRoPE's axes
        self._tables = {
            name: zeros(self.most, graphs.table_width).fill_(len(pool) - 1)
            for name, pool in pools.items()
        }
        self._lora_slots = zeros(self.most, 1, dtype=torch.float32).fill_(NO_SLOT)
        self._owners = torch.arange(self.most, device=device)
        self._logits = zeros(self.most, config.vocab_size, dtype=torch.float32)
        # The largest graph is captured first, so that the others fit into the memory that it used.
        self._replays = {n: graphs.capture(partial(self._step, n)) for n in reversed(graphs.sizes)}

    def __call__(
        self,
        slices: Mapping[str, Sequence[SequenceSlice]],
        token_ids: Tensor,
        positions: NDArray[np.int64] | None,
        lora_slots: NDArray[np.float32] | None,
    ) -> Tensor:
        """The logits of `slices`, which have a token each. The next call overwrites them."""
        count = len(token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        places = np.zeros(self._places.shape, np.int64)
        places[:, :count] = [piece.start for piece in next(iter(slices.values()))]
        if positions is not None:
            places[1:, :count] = positions.T
        for name, own in slices.items():
            self._slices[name] = [*own, *[self._padding[name]] * (size - count)]
            tables = tables_of(self._slices[name])
            # The columns to the right keep earlier steps' entries, which no kernel reads.
            self._tables[name][:size, : tables.shape[1]] = upload(tables, self._device)
        self._places.copy_(upload(places, self._device))
        self._token_ids[:count] = token_ids  # a padding row keeps some earlier, valid token
        if lora_slots is not None:
            self._lora_slots[:count] = upload(lora_slots, self._device, np.float32)
        elif self._decoder.lora:
            self._lora_slots.fill_(NO_SLOT)
        self._replays[size]()
        return self._logits[:count]

    def _step(self, size: int) -> None:
        places, caches = self._places[:, :size], {}
        for name, pool in self._pools.items():
            buffers = self._tables[name][:size], self._owners[:size], places[0]
            caches[name] = Cache(pool, PagedBatch(self._slices[name][:size], self._device, buffers))
        step = ModelInput(self._token_ids[:size], places[-3:].T, None, self._lora_slots[:size])
        self._logits[:size] = self._decoder(step, caches, None)
