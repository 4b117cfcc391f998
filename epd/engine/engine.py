"""One step of continuous batching: plan it, launch it, and wait for its tokens.

A step can be planned and launched while the one before it is still on the device. It then takes
that one's tokens from where they lie.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from epd.engine.runner import Runner, StepInput
from epd.engine.sampling.grammar import Vocabulary
from epd.engine.sampling.sampler import SamplerOutput
from epd.engine.sampling.scores import Draw
from epd.engine.scheduler import Chunk, Scheduler
from epd.engine.sequence import AWAITED, Sequence
from epd.errors import RequestError
from epd.kernels.batch import SequenceSlice
from epd.kernels.device import guarded, upload
from epd.protocol.sampling import Logprobs

# For each sequence that samples: a token for each of its choices, or why there is none.
Sampled = dict[Sequence, list[tuple[int, Logprobs | None]] | RequestError]


@dataclass(frozen=True, slots=True)
class InflightBatch:
    """A step that has been launched."""

    chunks: list[Chunk]
    picks: SamplerOutput
    places: dict[Sequence, range]  # of each one's choices among the picks
    errors: dict[Sequence, RequestError]

    def wait(self) -> Sampled:
        """When this returns, the device has also written the step's KV."""
        with guarded(self.picks.tokens.device):
            picks = self.picks.wait()
        return {s: self.errors.get(s) or picks[at.start : at.stop] for s, at in self.places.items()}


@dataclass(frozen=True, slots=True)
class Batch:
    """What a step reads. Its chunks' blocks stay held, so requests may come and go meanwhile."""

    chunks: list[Chunk]
    step: StepInput
    embedding_rows: list[int]
    previous: InflightBatch | None  # if that was still in flight when this was planned


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocabulary: Vocabulary,
        embeddings: Tensor | None,
        runs_ahead: bool = False,
    ) -> None:
        """`embeddings` is the table that sequences' `media_rows` point into.

        `runs_ahead` is for a device that works on after `launch` has returned.
        """
        self.runs_ahead = runs_ahead
        self.scheduler = scheduler
        self.runner = runner
        self.vocabulary = vocabulary
        self._embeddings = embeddings
        self._device = runner.kv.device

    def plan(self, chunks: list[Chunk], previous: InflightBatch | None = None) -> Batch:
        token_ids: list[int] = []
        media: dict[int, int] = {}  # row of the step: row of the embeddings
        logit_rows, carried = [], []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.media_rows:
                for row, index in enumerate(range(chunk.start, chunk.end), len(token_ids)):
                    if index in sequence.media_rows:
                        media[row] = sequence.media_rows[index]
            token_ids += sequence.tokens[chunk.start : chunk.end]
            if previous and token_ids[-1] == AWAITED:
                carried.append((len(token_ids) - 1, previous.places[sequence].start))
            if chunk.samples:
                logit_rows += [len(token_ids) - 1] * len(sequence.choices)
        positions = None
        if self.runner.decoder.config.mrope_axes:
            positions = np.concatenate([c.sequence.positions(c.start, c.end) for c in chunks])
        slices = [SequenceSlice(chunk.start, chunk.length, chunk.blocks) for chunk in chunks]
        copies = [(c.original, c.blocks[-1]) for c in chunks if c.original is not None]
        step = StepInput(slices, token_ids, list(media), logit_rows, positions, copies, carried)
        return Batch(chunks, step, list(media.values()), previous)

    def launch(self, batch: Batch) -> InflightBatch:
        """The slow part. It changes only the KV blocks that the batch holds, and its guides.

        A GPU is still working on the batch when this returns, and has finished `previous`.
        """
        with guarded(self._device):
            previous, embeddings = batch.previous, None
            if batch.embedding_rows and self._embeddings is not None:
                embeddings = self._embeddings[upload(batch.embedding_rows, self._device)]
            sampled = previous.picks.tokens if previous else None
            logits = self.runner.lead(batch.step, embeddings, sampled)
            # The forward pass is queued, so the device has work while penalties and grammars learn
            # the last tokens.
            return self._sample(batch.chunks, logits, previous.wait() if previous else {})

    def _sample(self, chunks: list[Chunk], logits: Tensor, latest: Sampled) -> InflightBatch:
        draws: list[Draw] = []
        places: dict[Sequence, range] = {}
        errors: dict[Sequence, RequestError] = {}
        for sequence in (chunk.sequence for chunk in chunks if chunk.samples):
            prompt, allowed = sequence.prompt.token_ids, None
            output = sequence.tokens[len(prompt) :]
            if output[-1:] == [AWAITED]:
                picks = latest[sequence]
                output[-1:] = [] if isinstance(picks, RequestError) else [picks[0][0]]
            try:
                allowed = sequence.guide.allowed(output) if sequence.guide else None
            except RequestError as error:  # of one request, and no harm to the others
                errors[sequence] = error
            places[sequence] = range(len(draws), len(draws) + len(sequence.choices))
            draws += [Draw(sequence.sampling, c, prompt, output, allowed) for c in sequence.choices]
        return InflightBatch(chunks, SamplerOutput(logits, draws), places, errors)
