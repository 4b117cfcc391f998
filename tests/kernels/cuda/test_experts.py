"""Routed experts: on a GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from epd.kernels.ops import Routing
from epd.kernels.quantized import Quantized
from epd.kernels.reference import ExpertWeights
from tests.support.gpu import DEVICE
from tests.support.interpreter import REFERENCE, assert_close, each_dtype, random

pytestmark = pytest.mark.slow


def experts_of(kernels, count, inner, outer):
    """`down` is a transposed view, as it is of some checkpoints."""
    stacked = random(kernels, count, 3, inner, outer) / 8
    return [ExpertWeights(gate, up, down.T) for gate, up, down in stacked]


def logits_of(rows, count):
    """Without ties, which `topk` may break differently on a GPU."""
    return torch.rand(rows, count, generator=torch.Generator().manual_seed(0)).argsort() / 2


@pytest.mark.parametrize(
    ("rows", "sizes", "activation", "routing"),
    [
        pytest.param(1, (8, 16, 32), "silu", Routing(top_k=3), id="one row"),
        pytest.param(0, (8, 16, 32), "silu", Routing(top_k=3), id="no row"),
        pytest.param(110, (3, 16, 16), "silu", Routing(top_k=2), id="several tiles an expert"),
        pytest.param(65, (2, 16, 16), "silu", Routing(top_k=2), id="the most tiles"),
        pytest.param(
            5,
            (5, 70, 136),
            "gelu_tanh",
            Routing(top_k=2, renormalise=False, scales=torch.linspace(0.5, 2, 5)),
            id="odd sizes and scales",
        ),
    ],
)
@each_dtype
def test_the_experts(kernels, rows, sizes, activation, routing):
    experts, x = experts_of(kernels, *sizes), random(kernels, rows, sizes[2])
    logits, placed = logits_of(rows, len(experts)), routing
    if routing.scales is not None:
        placed = replace(routing, scales=routing.scales.to(DEVICE))
    actual = kernels.experts(experts, activation, placed)(kernels.place(x), kernels.place(logits))
    assert_close(kernels, actual, REFERENCE.experts(experts, activation, routing)(x, logits))


@each_dtype
def test_quantised_experts(kernels):
    def quantised(matrix):
        scales = torch.tensor([1 / 64, 1 / 32]).expand(16, 2)
        return Quantized(
            (matrix * 64).to(torch.int8), scales, 16, 8, order=torch.arange(16).roll(3)
        )

    plain = experts_of(kernels, 3, 16, 16)
    experts = [ExpertWeights(quantised(e.gate), e.up, quantised(e.down)) for e in plain]
    arguments, x, logits = (
        (experts, "silu", Routing(top_k=2)),
        random(kernels, 4, 16),
        logits_of(4, 3),
    )
    actual = kernels.experts(*arguments)(kernels.place(x), kernels.place(logits))
    assert_close(kernels, actual, REFERENCE.experts(*arguments)(x, logits))
