"""Drafts from a checkpoint's own layer for multi-token prediction (MTP).

The layer takes the decoder's output for one token, and the next token, and predicts the token after
that. It has a small KV pool of its own, for the latest tokens that this worker has decoded. So it
knows the prompt only through the decoder's outputs, and prefill neither runs it nor sends its KV.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from epd.engine.request import Sequence
from epd.engine.scheduler import Chunk
from epd.engine.speculation.draft_model import Branch, DraftModel, Drawn, draw_drafts
from epd.kernels.batch import SequenceSlice
from epd.kernels.device import upload
from epd.layers.graph import ModelInput
from epd.layers.mtp import MtpLayer

_MOST_UNREAD = 16  # rows of one sequence; while the layer does not run, it misses the older ones


@dataclass(slots=True)
class _Context:
    """What the layer knows of one sequence."""

    ring: int  # its part of the layer's pool
    stored: int = 0  # rows in the KV, besides those of drafts
    # The decoder's outputs that are not in the KV yet, each with its token's index.
    unread: list[tuple[int, Tensor]] = field(default_factory=list)
    output: Tensor | None = None  # the layer's own, from which it drew the latest draft


class MtpModel(DraftModel):
    def __init__(self, layer: MtpLayer) -> None:
        self.nbytes = layer.nbytes
        self._layer = layer
        self._contexts = WeakKeyDictionary[Sequence, _Context]()

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether it has seen the step that gave the sequence's last token."""
        unread = self._contexts[sequence].unread if sequence in self._contexts else []
        return bool(unread) and unread[-1][0] == len(sequence.tokens) - 2

    def observe(self, kept: Mapping[Chunk, int], hidden: Tensor) -> None:
        running = {chunk.sequence for chunk in kept}
        for gone in set(self._contexts) - running:
            del self._contexts[gone]
        outputs = self._layer.from_decoder(hidden).split([chunk.length for chunk in kept])
        for (chunk, count), rows in zip(kept.items(), outputs, strict=True):
            if chunk.sequence not in self._contexts:
                taken = {context.ring for context in self._contexts.values()}
                self._contexts[chunk.sequence] = _Context(min({*range(len(kept))} - taken))
            unread = self._contexts[chunk.sequence].unread
            unread += enumerate(rows[:count], chunk.start)
            del unread[:-_MOST_UNREAD]

    def extend(self, branches: list[Branch]) -> list[list[Drawn]]:
        layer, contexts = self._layer, [self._contexts[b.room.sequence] for b in branches]
        slices: list[SequenceSlice] = []
        hidden, tokens, positions = [], [], []
        for branch, context in zip(branches, contexts, strict=True):
            sequence, depth = branch.room.sequence, len(branch.drawn)
            if depth and context.output is not None:
                rows = [(branch.room.start + depth - 1, context.output)]
                start = context.stored + depth - 1
                tokens.append(branch.drawn[-1])
            else:
                rows, start, context.unread = context.unread, context.stored, []
                context.stored += len(rows)
                tokens += [sequence.tokens[index + 1] for index, _ in rows]
            hidden += [row for _, row in rows]
            positions += [index for index, _ in rows]  # only their differences matter to RoPE
            slices.append(layer.slice(context.ring, start, len(rows)))
        device = layer.kernels.device
        step = ModelInput(upload(tokens, device), upload(positions, device)[:, None])
        last_rows = upload(np.cumsum([each.length for each in slices]) - 1, device)
        outputs = layer(step, torch.stack(hidden), slices)[last_rows]
        for context, output in zip(contexts, outputs, strict=True):
            context.output = output
        return draw_drafts(branches, layer.head(outputs), layer.kernels.draw)
