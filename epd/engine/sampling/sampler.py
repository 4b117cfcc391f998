"""Choose each row's next token, on the device and without waiting for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from epd.engine.sampling.scores import SamplingRow, adjust
from epd.kernels.device import Download, upload
from epd.protocol.sampling import Logprobs

_COLDEST = 1e-5  # below this, dividing by the temperature could overflow; it is greedy in effect
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Sampled(NamedTuple):
    token: int
    logprobs: Logprobs | None


class SamplerOutput:
    """A draw depends on the scores, the seed, the choice and the position, and on no state.

    So a request gives the same tokens alone or in a batch, on any worker, and when resumed.
    """

    def __init__(self, logits: Tensor, draws: Sequence[SamplingRow]) -> None:
        """`logits` is overwritten."""
        device = logits.device
        asked = (draw.sampling.logprobs for draw in draws)
        self._counts = {row: count for row, count in enumerate(asked) if count is not None}
        reported = upload(list(self._counts), device) if self._counts else None
        logprobs = None if reported is None else logits[reported].log_softmax(dim=-1)
        self.tokens = _choose(logits, draws)  # on the device
        report: list[Tensor] = []
        if logprobs is not None:
            logprobs.nan_to_num_(_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)
            chosen = logprobs.gather(1, self.tokens[reported][:, None])[:, 0]
            report = [chosen, *logprobs.topk(max(self._counts.values()))]
        self._download = Download(device, self.tokens, *report)
        self._sampled: list[Sampled] | None = None

    def wait(self) -> list[Sampled]:
        """The first call is a step's one synchronisation."""
        if self._sampled is None:
            tokens, *report = self._download.wait()
            reports = {
                row: Logprobs(chosen, tuple(zip(ids, values, strict=True))[: self._counts[row]])
                for row, chosen, values, ids in zip(self._counts, *report, strict=True)
            }
            self._sampled = [Sampled(token, reports.get(row)) for row, token in enumerate(tokens)]
        return self._sampled


def _choose(logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
    adjust(logits, draws)
    tokens = _best(logits)
    if warm := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]:
        rows = upload(warm, logits.device)
        tokens[rows] = _sample_randomly(logits[rows], [draws[row] for row in warm])
    return tokens


def _best(scores: Tensor) -> Tensor:
    """The index of each row's largest score. On a CPU NumPy finds it ten times as fast as torch."""
    if scores.is_cpu:
        return torch.from_numpy(scores.numpy().argmax(axis=-1))
    return scores.max(dim=-1).indices


def _column(values: Sequence[float], beside: Tensor) -> Tensor:
    return upload(values, beside.device, np.float32)[:, None]


def _cut_tail(scores: Tensor, draws: Sequence[SamplingRow]) -> None:
    """`min_p` and `top_k` each set a lowest score."""
    vocabulary = scores.shape[1]
    ks = [draw.sampling.top_k if 0 < draw.sampling.top_k < vocabulary else 0 for draw in draws]
    if not any(ks) and not any(draw.sampling.min_p for draw in draws):
        return
    best = scores.topk(max(*ks, 1)).values
    gaps = [math.log(d.sampling.min_p) if d.sampling.min_p else -math.inf for d in draws]
    k = upload(ks, scores.device)[:, None]
    kth = best.gather(1, (k - 1).clamp(min=0)).masked_fill_(k == 0, -torch.inf)
    lowest = torch.maximum(kth, best[:, :1] + _column(gaps, scores))
    scores.masked_fill_(scores < lowest, -torch.inf)


def _sample_randomly(logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
    """The largest of the scores plus Gumbel noise is a draw from their softmax."""
    scores = logits / _column([draw.sampling.temperature for draw in draws], logits)
    _cut_tail(scores, draws)
    noisy = scores + _gumbel_noise(draws, logits.shape[1], logits.device)
    if all(draw.sampling.top_p == 1 for draw in draws):
        return _best(noisy)
    top_p = _column([draw.sampling.top_p for draw in draws], logits)
    return (nucleus_by_striking if logits.is_cpu else nucleus_by_sorting)(scores, noisy, top_p)


def nucleus_by_sorting(scores: Tensor, noisy: Tensor, top_p: Tensor) -> Tensor:
    """The best of `noisy` in the nucleus: the likeliest tokens that together reach `top_p`."""
    ordered = scores.sort(dim=-1, descending=True).values
    last = (ordered.softmax(dim=-1).cumsum(dim=-1)[:, :-1] < top_p).sum(dim=-1, keepdim=True)
    outside = (scores < ordered.gather(1, last)) & (top_p < 1)
    return _best(noisy.masked_fill_(outside, -torch.inf))


def nucleus_by_striking(scores: Tensor, noisy: Tensor, top_p: Tensor) -> Tensor:
    """The result of `nucleus_by_sorting`, by rejection.

    A winner outside the nucleus is struck out, with every token that is no likelier, until a winner
    is inside. On a CPU those few passes take far less than a sort. A GPU would stall in each.
    """
    tokens = _best(noisy)[:, None]
    probabilities = scores.softmax(dim=-1)
    while True:
        likelier = scores > scores.gather(1, tokens)
        mass = (probabilities * likelier).sum(dim=-1, keepdim=True)
        outside = (mass >= top_p) & (mass > 0) & (top_p < 1)
        if not outside.any():
            return tokens[:, 0]
        tokens = _best(noisy.masked_fill_(outside & ~likelier, -torch.inf))[:, None]


def _gumbel_noise(draws: Sequence[SamplingRow], vocabulary: int, device: torch.device) -> Tensor:
    """Hash (seed, choice, position, token) in 32-bit integers, alike on every device."""
    names = (f"{draw.sampling.seed} {draw.choice} {draw.position}" for draw in draws)
    digests = b"".join(blake3(name.encode()).digest(8) for name in names)
    keys = upload(np.frombuffer(bytearray(digests), np.int32), device, np.int32).view(-1, 2, 1)
    bits = torch.arange(vocabulary, dtype=torch.int32, device=device) + keys[:, 0]
    for multiplier in (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39):
        bits.mul_(multiplier)
        bits ^= (bits >> 16).bitwise_and_(0xFFFF)
        bits ^= keys[:, 1]
    # Winners come from the small end of `uniform`, where float32 is finest.
    uniform = (bits & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
