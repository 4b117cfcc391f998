"""Drafts from a four-bit copy of the decoder, which reads and writes the decoder's own pools.

The step that verifies the drafts overwrites the KV that the copy wrote. A recurrent state is
advanced in a spare block.
"""

import numpy as np

from epd.engine.batch import with_adapters
from epd.engine.runner import Runner, StepInput
from epd.engine.speculation.draft_model import Branch, DraftModel, Drawn, draw_drafts
from epd.kernels.batch import SequenceSlice
from epd.layers.draft_copy import DraftCopy


class CopyModel(DraftModel):
    def __init__(self, copy: DraftCopy, runner: Runner) -> None:
        self.nbytes = copy.nbytes
        self._runner = runner.with_decoder(copy.decoder)
        # A wrong guess would stay in a recurrent state.
        self.checks_guesses = not copy.decoder.config.is_recurrent

    def extend(self, branches: list[Branch]) -> list[list[Drawn]]:
        logits = self._runner.forward(self._input(branches), None)
        return draw_drafts(branches, logits, self._runner.decoder.kernels.draw)

    def _input(self, branches: list[Branch]) -> StepInput:
        decoder, requests = self._runner.decoder, [b.room.sequence.request for b in branches]
        slices: dict[str, list[SequenceSlice]] = {name: [] for name in self._runner.pools}
        tokens, positions, copies = [], [], []
        for branch, request in zip(branches, requests, strict=True):
            room, length = branch.room, 1 + len(branch.guesses)
            start = room.start + len(branch.drawn)
            tokens += [(branch.drawn or room.sequence.tokens)[-1], *branch.guesses]
            copies += [] if branch.drawn else room.blocks.copies
            for name, table in room.blocks.tables.items():
                slices[name].append(SequenceSlice(start, length, table))
            if decoder.config.uses_mrope:
                positions.append(request.positions(start, start + length))
        joined = np.concatenate(positions) if positions else None
        step = StepInput(slices, tokens, [], range(len(tokens)), joined, copies)
        return with_adapters(step, decoder.lora, requests)
