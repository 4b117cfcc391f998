"""One step of continuous batching: plan, run, commit."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from epd.engine.grammar import Vocabulary
from epd.engine.runner import Runner, StepInput
from epd.engine.sampler import sample
from epd.engine.scheduler import Chunk, Scheduler
from epd.engine.scores import Draw
from epd.engine.sequence import Sequence
from epd.errors import RequestError
from epd.kernels.batch import Segment
from epd.params.sampling import Logprobs

# For each chunk that samples: a token for each of its sequence's choices, or why there is none.
Sampled = list[list[tuple[int, Logprobs | None]] | RequestError]


@dataclass(frozen=True, slots=True)
class Batch:
    """All that a step reads, so that requests may come and go while it runs."""

    chunks: list[Chunk]
    step: StepInput
    embeddings: Tensor | None


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocabulary: Vocabulary,
        embeddings: Tensor | None,
    ) -> None:
        """`embeddings` is the table that sequences' `media_rows` point into."""
        self.scheduler = scheduler
        self.runner = runner
        self.vocabulary = vocabulary
        self._embeddings = embeddings

    def plan(self, chunks: list[Chunk]) -> Batch:
        token_ids: list[int] = []
        media: dict[int, int] = {}  # row of the step: row of the embeddings
        logit_rows = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.media_rows:
                for row, index in enumerate(range(chunk.start, chunk.end), len(token_ids)):
                    if index in sequence.media_rows:
                        media[row] = sequence.media_rows[index]
            token_ids += sequence.tokens[chunk.start : chunk.end]
            if chunk.samples:
                logit_rows += [len(token_ids) - 1] * len(sequence.choices)
        positions = embeddings = None
        if self.runner.decoder.config.mrope_axes:
            positions = np.concatenate([c.sequence.positions(c.start, c.end) for c in chunks])
        if media and self._embeddings is not None:
            embeddings = self._embeddings[list(media.values())]
        segments = [Segment(chunk.start, chunk.length, chunk.blocks) for chunk in chunks]
        copies = [(c.original, c.blocks[-1]) for c in chunks if c.original is not None]
        step = StepInput(segments, token_ids, list(media), logit_rows, positions, copies)
        return Batch(chunks, step, embeddings)

    def run(self, batch: Batch) -> Sampled:
        """The slow part. It changes only the KV blocks that the batch holds, and its guides."""
        logits = self.runner.lead(batch.step, batch.embeddings)
        sequences = [chunk.sequence for chunk in batch.chunks if chunk.samples]
        draws: list[Draw] = []
        errors: dict[Sequence, RequestError] = {}
        for sequence in sequences:
            prompt, allowed = sequence.prompt.token_ids, None
            output = sequence.tokens[len(prompt) :]
            try:
                allowed = sequence.guide.allowed(output) if sequence.guide else None
            except RequestError as error:  # of one request, and no harm to the others
                errors[sequence] = error
            draws += [Draw(sequence.sampling, c, prompt, output, allowed) for c in sequence.choices]
        tokens = iter(sample(logits, draws))
        picks = {sequence: [next(tokens) for _ in sequence.choices] for sequence in sequences}
        return [errors.get(sequence) or picks[sequence] for sequence in sequences]
