"""Run one step's chunks through the decoder, in a single forward pass on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.engine.cuda_graphs import CudaGraphRunner, Graphs
from epd.errors import WorkerLost
from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.device import upload
from epd.layers.ranks import Topic
from epd.models.decoder import Decoder, MediaRows
from epd.models.decoder_config import kv_heads_of
from epd.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class StepInput:
    """The rows of a forward pass: each segment's tokens, one segment after another."""

    slices: Sequence[SequenceSlice]
    token_ids: Sequence[int]
    media_rows: Sequence[int]  # the rows that are placeholders
    logit_rows: Sequence[int]  # the rows whose next token is wanted
    positions: NDArray[np.int64] | None = None  # [row, 3]; by default each token's index
    copies: Sequence[tuple[int, int]] = ()  # of blocks, from and to, before all else
    # Rows whose token the host has not seen yet, each with its place among the last step's.
    carried: Sequence[tuple[int, int]] = ()


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, graphs: Graphs | None = None) -> None:
        """With `graphs` the pool has one more block, for their padding."""
        config, kernels, ranks = decoder.config, decoder.kernels, decoder.ranks
        self.decoder = decoder
        self.blocks = blocks
        self._device = kernels.device
        self._ranks = ranks
        heads = len(kv_heads_of(config.kv_heads, ranks.rank, ranks.size))
        # Block-major, so that a block moves in one read.
        shape = blocks + bool(graphs), heads, config.layers, 2, BLOCK_SIZE, config.head_dim
        self.kv = kernels.pool(shape)
        self._layers = list(self.kv.unbind(2))
        self._replays = CudaGraphRunner(decoder, self._layers, blocks, graphs) if graphs else None

    def forward(
        self, step: StepInput, embeddings: Tensor | None, sampled: Tensor | None = None
    ) -> Tensor:
        """The logits of `logit_rows`, until the next call. On a GPU this only queues the work.

        `embeddings` has a row for each of `media_rows`, and `sampled` the last step's tokens.
        Every rank must call this. `lead` and `follow` see to that.
        """
        for source, target in step.copies:
            self.kv[target] = self.kv[source]
        token_ids, rows = self._token_ids(step, sampled), len(step.token_ids)
        replays = self._replays
        if replays and embeddings is None and len(step.slices) == rows <= replays.most:
            return self._pick(replays(step.slices, token_ids, step.positions), step.logit_rows)
        batch = PagedBatch(step.slices, self._device)
        positions = batch.indices[:, None]
        if step.positions is not None:
            positions = upload(step.positions, self._device)
        media = None
        if embeddings is not None:
            media_rows = upload(step.media_rows, self._device)
            media = MediaRows(media_rows, self._ranks.broadcast(embeddings))
        x = self.decoder(token_ids, media, positions, self._layers, batch)
        return self.decoder.logits(self._pick(x, step.logit_rows))

    def lead(self, step: StepInput, embeddings: Tensor | None, sampled: Tensor | None) -> Tensor:
        """`forward`, for rank 0."""
        self._tell((step, torch.get_num_threads()))
        try:
            return self.forward(step, embeddings, sampled)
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

    def _token_ids(self, step: StepInput, sampled: Tensor | None) -> Tensor:
        token_ids = upload(step.token_ids, self._device)
        if not step.carried:
            return token_ids
        if sampled is not None:  # on rank 0
            rows, places = upload(step.carried, self._device).unbind(1)
            token_ids[rows] = sampled[places]
        return self._ranks.broadcast(token_ids)

    def _pick(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x if list(rows) == list(range(len(x))) else x[upload(rows, self._device)]
