"""A step's chunks as the runner's input, and the runner's logits as tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from epd.engine.request import PENDING_TOKEN, Request, Sequence
from epd.engine.runner import StepInput
from epd.engine.sampling.sampler import Sampled, SamplerOutput
from epd.engine.sampling.scores import SamplingRow
from epd.engine.sampling.state import SamplingState
from epd.engine.scheduler import Chunk
from epd.errors import RequestError
from epd.kernels.batch import SequenceSlice
from epd.kernels.device import guarded
from epd.kernels.draw import Draw
from epd.kernels.lora_slots import LoraSlots

# For each sequence that samples: a token for each of its rows of logits, or why there is none.
StepResults = dict[Sequence, list[Sampled] | RequestError]


@dataclass(frozen=True, slots=True)
class InflightBatch:
    """A step that has been launched. A GPU may still be working on it."""

    chunks: list[Chunk]
    output: SamplerOutput
    rows: dict[Sequence, slice]  # of the output
    errors: dict[Sequence, RequestError]

    def wait(self) -> StepResults:
        """When this returns, the device has also written the step's KV."""
        with guarded(self.output.tokens.device):
            sampled = self.output.wait()
        return {s: self.errors.get(s) or sampled[rows] for s, rows in self.rows.items()}


@dataclass(frozen=True, slots=True)
class ScheduledBatch:
    """All that a forward pass reads, so that requests may come and go while it runs."""

    chunks: list[Chunk]
    step: StepInput
    embedding_rows: list[int]  # of the encoder cache, for `step.media_rows`
    states: list[SamplingState]  # of each chunk's sequence
    previous: InflightBatch | None  # if that was still in flight when this batch was scheduled

    @staticmethod
    def of(
        chunks: list[Chunk],
        states: Mapping[Sequence, SamplingState],
        previous: InflightBatch | None,
        uses_mrope: bool,
    ) -> "ScheduledBatch":
        token_ids: list[int] = []
        media: dict[int, int] = {}  # row of the step: row of the encoder cache
        slices: dict[str, list[SequenceSlice]] = {name: [] for name in chunks[0].blocks.tables}
        logit_rows, carried = [], []
        for chunk in chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            if request.embedding_rows:
                for row, index in enumerate(range(chunk.start, chunk.end), len(token_ids)):
                    if index in request.embedding_rows:
                        media[row] = request.embedding_rows[index]
            token_ids += sequence.tokens[chunk.start : chunk.end] + chunk.drafts
            if previous and token_ids[-1] == PENDING_TOKEN:
                carried.append((len(token_ids) - 1, previous.rows[sequence].start))
            if chunk.samples:
                last = len(token_ids) - len(chunk.drafts) - 1
                logit_rows += [last] * len(sequence.choices) + [*range(last + 1, len(token_ids))]
            images = request.images_within(chunk.start, chunk.end) if request.bidirectional else ()
            for name, table in chunk.blocks.tables.items():
                slices[name].append(SequenceSlice(chunk.start, chunk.length, table, images))
        positions = None
        if uses_mrope:
            positions = np.concatenate(
                [c.sequence.request.positions(c.start, c.end) for c in chunks]
            )
        copies = [copy for chunk in chunks for copy in chunk.blocks.copies]
        step = StepInput(slices, token_ids, list(media), logit_rows, positions, copies, carried)
        own = [states[chunk.sequence] for chunk in chunks]
        return ScheduledBatch(chunks, step, list(media.values()), own, previous)

    def step_with(self, lora: LoraSlots | None) -> StepInput:
        return with_adapters(self.step, lora, [chunk.sequence.request for chunk in self.chunks])

    def sample(self, logits: Tensor, kernel: Draw) -> InflightBatch:
        """Queue the draws. Penalties and grammars need the previous step's tokens for that.

        This batch's forward pass is queued already, so a GPU works while the host waits for those
        tokens and fills the grammars' masks.
        """
        latest = self.previous.wait() if self.previous else {}
        rows: list[SamplingRow] = []
        places: dict[Sequence, slice] = {}
        errors: dict[Sequence, RequestError] = {}
        for chunk, state in zip(self.chunks, self.states, strict=True):
            if not chunk.samples:
                continue
            sequence, own = chunk.sequence, []
            new = sequence.tokens[state.known :]
            if new[-1:] == [PENDING_TOKEN]:
                sampled = latest[sequence]
                new[-1:] = [] if isinstance(sampled, RequestError) else [sampled[0].token]
            try:
                own = state.rows(new, chunk.drafts, sequence.choices)
            except RequestError as error:  # of one request, and no harm to the others
                errors[sequence] = error
            places[sequence] = slice(len(rows), len(rows) + len(own))
            unused = len(sequence.choices) + len(chunk.drafts) - len(own)
            rows += own + [SamplingRow(sequence.request.job.sampling)] * unused
        return InflightBatch(self.chunks, SamplerOutput(logits, rows, kernel), places, errors)


def with_adapters(step: StepInput, lora: LoraSlots | None, requests: list[Request]) -> StepInput:
    """`step`, with the slot of each row's adapter and the adapters that no slot holds yet."""
    if lora is None:
        return step
    slots, loads = lora.assign([request.lora for request in requests])
    lengths = [piece.length for piece in next(iter(step.slices.values()))]
    by_row = np.repeat(np.array(slots, np.float32), lengths)
    return replace(step, lora_slots=by_row[:, None], lora_loads=loads)


def accepted(draws: list[Sampled], drafts: list[int]) -> list[Sampled]:
    """A chunk's draws, up to and including the first that differs from the draft in its place."""
    wrong = (n for n, draft in enumerate(drafts[: len(draws)]) if draws[n].token != draft)
    return draws[: next(wrong, len(drafts)) + 1]
