"""The reference for Gated DeltaNet: linear attention whose memory is one matrix a head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.ops import DeltaRuleWeights

_CHUNK = 64  # tokens that one triangular solve takes
_L2_EPS = 1e-6


def delta_rule(
    projected: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: PagedBatch
) -> Tensor:
    """See `Kernels.delta_rule`."""
    rows = projected.float().split([piece.length for piece in batch.slices])
    outputs = [
        _advance(own, weights, states[piece.blocks[0]], is_new=piece.start == 0)
        for own, piece in zip(rows, batch.slices, strict=True)
    ]
    return torch.cat(outputs).to(projected.dtype)


def _advance(rows: Tensor, w: DeltaRuleWeights, state: Tensor, is_new: bool) -> Tensor:
    """Take one sequence's `state`, [key_head, size], through its next `rows`."""
    if is_new:
        state.zero_()
    group, (taps, channels) = w.value_heads // w.key_heads, w.conv.shape
    matrix_size = group * w.key_dim * w.value_dim
    matrices = state[:, :matrix_size].view(w.key_heads, group, w.key_dim, w.value_dim)
    history = state[:, matrix_size:].view(w.key_heads, taps - 1, -1)
    widths = [channels, w.value_heads * w.value_dim, w.value_heads, w.value_heads]
    mixed, gate, strength, decay = rows.split(widths, dim=1)

    query, key, value = _convolve(mixed, w, history)  # each [key_head, row, ...]
    query, key = _unit(query)[:, None] * w.key_dim**-0.5, _unit(key)[:, None]
    value = value.unflatten(2, (group, w.value_dim)).transpose(1, 2)
    by_head = w.key_heads, group, len(rows), 1
    beta = strength.sigmoid().T.reshape(by_head)
    log_decay = (w.decay_rate * F.softplus(decay + w.decay_bias)).T.reshape(by_head)

    chunks = zip(
        *(x.split(_CHUNK, dim=2) for x in (query, key, value, beta, log_decay)), strict=True
    )
    form = _one_token if len(rows) == 1 else _chunk
    out = torch.cat([form(matrices, *chunk) for chunk in chunks], dim=2)
    normed = F.rms_norm(out, (w.value_dim,), w.gain, w.eps)
    return normed.permute(2, 0, 1, 3).flatten(1) * F.silu(gate)


def _convolve(mixed: Tensor, w: DeltaRuleWeights, history: Tensor) -> tuple[Tensor, ...]:
    """Convolve each channel over time, and leave the latest inputs in `history`."""
    widths = [w.key_dim, w.key_dim, w.value_heads // w.key_heads * w.value_dim]

    def by_key_head(x: Tensor) -> Tensor:
        parts = x.split([w.key_heads * width for width in widths], dim=1)
        return torch.cat([part.unflatten(1, (w.key_heads, -1)) for part in parts], 2).transpose(
            0, 1
        )

    inputs, filters = torch.cat([history, by_key_head(mixed)], dim=1), by_key_head(w.conv)
    history.copy_(inputs[:, len(mixed) :])
    windows = inputs.unfold(1, len(w.conv), 1)  # [key_head, row, channel, tap]
    return tuple(F.silu((windows * filters.mT[:, None]).sum(dim=-1)).split(widths, dim=2))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(dim=-1, keepdim=True) + _L2_EPS)


def _one_token(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """The rule itself: decay the memory, then correct what it recalls for the key."""
    memory *= log_decay.exp()
    memory += key.mT * (beta * (value - key @ memory))
    return query @ memory


def _chunk(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """`_one_token` for many rows at once.

    Each row's correction depends on the earlier ones linearly, so a triangular solve finds all.
    """
    total = log_decay.cumsum(dim=2)
    between = (total - total.mT).tril().exp().tril()  # the decay from row j to row i
    overlaps = beta * between * (key @ key.mT)
    errors = beta * (value - total.exp() * (key @ memory))
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out: Tensor = total.exp() * (query @ memory) + (between * (query @ key.mT)) @ corrections
    last = total[:, :, -1:]
    memory.mul_(last.exp()).add_((key * (last - total).exp()).mT @ corrections)
    return out
