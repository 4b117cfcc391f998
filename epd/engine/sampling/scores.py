"""From the model's logits to the scores that a token is drawn from, for a whole batch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epd.kernels.device import upload
from epd.protocol.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Draw:
    sampling: Sampling
    choice: int = 0
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()  # the answer so far
    allowed: bytes | None = None  # by its grammar: a bit for each token


def adjust(logits: Tensor, draws: Sequence[Draw]) -> None:
    """In place, and in vLLM's order: grammar, bias, `min_tokens`, then the penalties."""
    rows = list(enumerate(draws))
    if guided := [row for row, draw in rows if draw.allowed]:
        bits = np.stack([np.frombuffer(draws[row].allowed or b"", np.uint8) for row in guided])
        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
        barred, own = upload(allowed == 0, logits.device, np.bool_), upload(guided, logits.device)
        logits[own] = logits[own].masked_fill_(barred, -torch.inf)
    if cells := _cells(logits, ((row, draw.sampling.logit_bias) for row, draw in rows)):
        biases = [bias for draw in draws for bias in draw.sampling.logit_bias.values()]
        logits[cells] += upload(biases, logits.device, np.float32)
    early = [(r, d.sampling.end_tokens) for r, d in rows if len(d.output) < d.sampling.min_tokens]
    if cells := _cells(logits, early):
        logits[cells] -= 1e20  # finite, so that a grammar that allows nothing else can end
    _penalise(logits, draws)


def _penalise(logits: Tensor, draws: Sequence[Draw]) -> None:
    def setting(name: str, rows: Tensor) -> Tensor:
        values = [getattr(draw.sampling, name) for draw in draws]
        return upload(values, logits.device, np.float32)[rows]

    rows = list(enumerate(draws))
    seen = [(r, {*d.prompt, *d.output}) for r, d in rows if d.sampling.repetition_penalty != 1]
    if cells := _cells(logits, seen):
        scores, penalty = logits[cells], setting("repetition_penalty", cells[0])
        logits[cells] = torch.where(scores > 0, scores / penalty, scores * penalty)
    counted = [
        (row, Counter(draw.output))
        for row, draw in rows
        if draw.sampling.presence_penalty or draw.sampling.frequency_penalty
    ]
    if cells := _cells(logits, counted):
        counts = upload([n for _, tokens in counted for n in tokens.values()], logits.device)
        logits[cells] -= setting("frequency_penalty", cells[0]) * counts
        logits[cells] -= setting("presence_penalty", cells[0])


def _cells(
    logits: Tensor, tokens_by_row: Iterable[tuple[int, Iterable[int]]]
) -> tuple[Tensor, Tensor] | None:
    pairs = [(row, np.fromiter(tokens, np.int64)) for row, tokens in tokens_by_row if tokens]
    if not pairs:
        return None
    rows = np.repeat([row for row, _ in pairs], [len(tokens) for _, tokens in pairs])
    columns = np.concatenate([tokens for _, tokens in pairs])
    return upload(rows, logits.device), upload(columns, logits.device)
