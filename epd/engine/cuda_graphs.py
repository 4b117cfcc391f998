"""Run decode steps as CUDA graphs: with fixed shapes, on fixed buffers, and without Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.kernels.batch import PagedBatch, SequenceSlice, by_row, tables_of
from epd.kernels.device import upload
from epd.kernels.lora_slots import NO_SLOT
from epd.kernels.ops import Cache
from epd.kernels.piecewise import Capture, padded_size
from epd.layers.decoder import Decoder
from epd.layers.graph import ModelInput

_MOST_ROWS = 512  # a larger step computes for so long that its launches hardly count
_MOST_ROWS_A_SEQUENCE = 8  # a token and its drafts; each of those rows reads the whole context


def buckets(rows: int) -> list[int]:
    """The batch sizes to capture for steps of up to `rows`, smallest first."""
    return _up_to(rows, [1, 2, 4, *range(8, 128, 8), *range(128, _MOST_ROWS, 32)])


def piecewise_buckets(rows: int) -> list[int]:
    """As `buckets`, but fewer, since each of these sizes takes a graph for every layer."""
    return _up_to(rows, [8, 16, *range(32, 256, 32), *range(256, _MOST_ROWS, 64)])


def _up_to(rows: int, sizes: list[int]) -> list[int]:
    rows = min(rows, _MOST_ROWS)
    return [*(size for size in sizes if size < rows), rows]


@dataclass(frozen=True, slots=True)
class GraphConfig:
    capture: Capture
    sizes: Sequence[int]  # of the graphs of whole decode steps, smallest first
    table_width: int  # the most blocks of one sequence
    piecewise_sizes: Sequence[int] = ()  # of the graphs between the mixers, for other steps

    def widest(self) -> "GraphConfig":
        """For measuring torch's memory: smaller graphs reuse that of the largest."""
        return replace(self, sizes=self.sizes[-1:], piecewise_sizes=self.piecewise_sizes[-1:])

    def count(self, layers: int) -> int:
        return len(self.sizes) + len(self.piecewise_sizes) * (layers + 1)


class CudaGraphRunner:
    """A step is padded to the next captured size.

    Each padding row is the first token of a sequence, so it reads nothing that a pool held. All
    padding rows write to the spare block at the end of each pool.

    A sequence with draft tokens becomes a slice for each of its rows. Attention stores the KV of
    all rows before any row attends, so a draft sees the drafts before it. A recurrent state takes
    its tokens one after another, so a model that has one replays such a step piecewise.
    """

    def __init__(self, decoder: Decoder, pools: Mapping[str, Tensor], graphs: GraphConfig) -> None:
        config, self.most = decoder.config, graphs.sizes[-1]
        self._decoder = decoder
        self._pools = pools
        self._sizes = graphs.sizes
        self._longest_slice = 1 if config.is_recurrent else _MOST_ROWS_A_SEQUENCE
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

    def takes(self, slices: Mapping[str, Sequence[SequenceSlice]]) -> bool:
        lengths = [piece.length for piece in next(iter(slices.values()))]
        return sum(lengths) <= self.most and max(lengths) <= self._longest_slice

    def __call__(
        self,
        slices: Mapping[str, Sequence[SequenceSlice]],
        token_ids: Tensor,
        positions: NDArray[np.int64] | None,
        lora_slots: NDArray[np.float32] | None,
    ) -> Tensor:
        """The logits of every row. The next call overwrites them."""
        count, size = len(token_ids), padded_size(self._sizes, len(token_ids))
        slices = {name: own if len(own) == count else by_row(own) for name, own in slices.items()}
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
