"""Choose each row's next token."""

import math
from collections.abc import Sequence

import torch
from blake3 import blake3
from torch import Tensor

from epd.engine.scores import Draw, adjust
from epd.params.sampling import Logprobs

_COLDEST = 1e-5  # below this, dividing by the temperature could overflow; it is greedy in effect
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, Logprobs | None]]:
    """A draw depends on the scores, the seed, the choice and the position, and on no state.

    So a request gives the same tokens alone or in a batch, on any worker, and when resumed.
    `logits` is overwritten.
    """
    reported = [row for row, draw in enumerate(draws) if draw.sampling.logprobs is not None]
    logprobs = logits[reported].log_softmax(dim=-1) if reported else None
    adjust(logits, draws)
    tokens = logits.max(dim=-1).indices
    if rows := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]:
        tokens[rows] = _sample_randomly(logits[rows], [draws[row] for row in rows])
    reports: dict[int, Logprobs] = {}
    if logprobs is not None:
        counts = [draws[row].sampling.logprobs or 0 for row in reported]
        reports = dict(zip(reported, _report(logprobs, tokens[reported], counts), strict=True))
    return [(token, reports.get(row)) for row, token in enumerate(tokens.tolist())]


def _report(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> list[Logprobs]:
    logprobs = logprobs.nan_to_num_(_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in logprobs.topk(max(counts)))
    return [
        Logprobs(chosen[row], tuple(zip(ids[row], values[row], strict=True))[:count])
        for row, count in enumerate(counts)
    ]


def _cut_tail(scores: Tensor, draws: Sequence[Draw]) -> None:
    """`min_p` and `top_k` each set a lowest score."""
    vocabulary = scores.shape[1]
    ks = [draw.sampling.top_k if 0 < draw.sampling.top_k < vocabulary else 0 for draw in draws]
    if not any(ks) and not any(draw.sampling.min_p for draw in draws):
        return
    best = scores.topk(max(*ks, 1)).values
    gaps = [[math.log(d.sampling.min_p) if d.sampling.min_p else -math.inf] for d in draws]
    k = torch.tensor(ks, device=scores.device)[:, None]
    kth = best.gather(1, (k - 1).clamp(min=0)).masked_fill_(k == 0, -torch.inf)
    lowest = torch.maximum(kth, best[:, :1] + scores.new_tensor(gaps))
    scores.masked_fill_(scores < lowest, -torch.inf)


def _sample_randomly(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The largest of the scores plus Gumbel noise is a draw from their softmax."""
    scores = logits / logits.new_tensor([[draw.sampling.temperature] for draw in draws])
    _cut_tail(scores, draws)
    noisy = scores + _gumbel_noise(draws, logits.shape[1], logits.device)
    tokens = noisy.max(dim=-1, keepdim=True).indices
    if all(draw.sampling.top_p == 1 for draw in draws):
        return tokens[:, 0]

    # A winner outside the nucleus is struck out with all that are no likelier, until one is inside.
    # That takes a few passes, where sorting the vocabulary would take far longer.
    probabilities = scores.softmax(dim=-1)
    top_p = logits.new_tensor([[draw.sampling.top_p] for draw in draws])
    while True:
        likelier = scores > scores.gather(1, tokens)
        mass = (probabilities * likelier).sum(dim=-1, keepdim=True)
        outside = (mass >= top_p) & (mass > 0) & (top_p < 1)
        if not outside.any():
            return tokens[:, 0]
        tokens = noisy.masked_fill_(outside & ~likelier, -torch.inf).max(-1, keepdim=True).indices


def _gumbel_noise(draws: Sequence[Draw], vocabulary: int, device: torch.device) -> Tensor:
    """Hash (seed, choice, position, token) in 32-bit integers, alike on every device."""
    names = (f"{draw.sampling.seed} {draw.choice} {len(draw.output)}" for draw in draws)
    digests = b"".join(blake3(name.encode()).digest(8) for name in names)
    keys = torch.frombuffer(bytearray(digests), dtype=torch.int32).view(-1, 2, 1).to(device)
    bits = torch.arange(vocabulary, dtype=torch.int32, device=device) + keys[:, 0]
    for multiplier in (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39):
        bits.mul_(multiplier)
        bits ^= (bits >> 16).bitwise_and_(0xFFFF)
        bits ^= keys[:, 1]
    # Winners come from the small end of `uniform`, where float32 is finest.
    uniform = (bits & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
