"""Run one step's chunks through the decoder, in a single forward pass on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.errors import WorkerLost
from epd.kernels.batch import PagedBatch, Segment
from epd.models.decoder import Decoder, MediaRows
from epd.models.decoder_config import kv_heads_of
from epd.models.ranks import Topic
from epd.params.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class StepInput:
    """The rows of a forward pass: each segment's tokens, one segment after another."""

    segments: Sequence[Segment]
    token_ids: Sequence[int]
    media_rows: Sequence[int]  # the rows that are placeholders
    logit_rows: Sequence[int]  # the rows whose next token is wanted
    positions: NDArray[np.int64] | None = None  # [row, 3]; by default each token's index
    copies: Sequence[tuple[int, int]] = ()  # of blocks, from and to, before all else


class Runner:
    def __init__(self, decoder: Decoder, blocks: int) -> None:
        config, kernels, ranks = decoder.config, decoder.kernels, decoder.ranks
        self.decoder = decoder
        self._device = kernels.device
        self._ranks = ranks
        heads = len(kv_heads_of(config.kv_heads, ranks.rank, ranks.size))
        # Block-major, so that a block moves in one read. Left unwritten, it costs no host memory.
        shape = blocks, heads, config.layers, 2, BLOCK_SIZE, config.head_dim
        self.kv = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        self._layers = list(self.kv.unbind(2))

    def forward(self, step: StepInput, embeddings: Tensor | None) -> Tensor:
        """The logits of `logit_rows`. `embeddings` has a row for each of `media_rows`.

        Every rank must call this. `lead` and `follow` see to that.
        """
        for source, target in step.copies:
            self.kv[target] = self.kv[source]
        batch = PagedBatch(step.segments, self._device)
        positions = batch.indices[:, None]
        if step.positions is not None:
            positions = torch.from_numpy(step.positions).to(self._device)
        media = None
        if embeddings is not None:
            media = MediaRows(self._indices(step.media_rows), self._ranks.broadcast(embeddings))
        x = self.decoder(self._indices(step.token_ids), media, positions, self._layers, batch)
        return self.decoder.logits(x[self._indices(step.logit_rows)])

    def lead(self, step: StepInput, embeddings: Tensor | None) -> Tensor:
        """`forward`, for rank 0."""
        self._tell((step, torch.get_num_threads()))
        try:
            return self.forward(step, embeddings)
        except Exception as error:
            if self._ranks.size == 1:
                raise
            raise WorkerLost(f"its ranks fell out of step: {error!r}") from error

    def follow(self) -> None:
        """Take part in rank 0's steps until it calls `dismiss`."""
        width, dtype = self.decoder.config.embedding_width, self.decoder.kernels.dtype
        while message := self._ranks.receive(0, Topic.STEP):
            step, threads = message
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
            embeddings = None
            if step.media_rows:
                embeddings = self.kv.new_empty(len(step.media_rows), width, dtype=dtype)
            self.forward(step, embeddings)

    def dismiss(self) -> None:
        self._tell(None)

    def _tell(self, message: object) -> None:
        for rank in range(1, self._ranks.size):
            self._ranks.send(rank, Topic.STEP, message)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
