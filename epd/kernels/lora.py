"""The `Lora` operation in plain torch: the reference, and the path of a GPU."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from epd.kernels.ops import Lora
from epd.kernels.reference import ACTIVATIONS, Activation


def run_lora(op: Lora, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
    """Every row meets every slot's `A`, and keeps the values of its own slot.

    That is `max_loras` times the least arithmetic, but it reads no value on the host, so a CUDA
    graph can replay it.
    """
    a, b = op.weights.a.to(x.dtype), op.weights.b.to(x.dtype).flatten(0, 1)
    parts, count, rank, _ = a.shape
    shrunk = (x @ a.flatten(0, 2).T).view(-1, parts, count, rank)
    is_foreign = slots != torch.arange(count, device=x.device)
    shrunk = shrunk.masked_fill_(is_foreign[:, None, :, None], 0).flatten(2)
    for part, (start, end) in enumerate(pairwise(op.weights.starts)):
        y[:, start:end].addmm_(shrunk[:, part], b[:, start:end])
    activate = ACTIVATIONS[cast(Activation, op.activation)]
    if not op.gated:
        return activate(y)
    gates, values = y.chunk(2, dim=1)
    return activate(gates) * values
