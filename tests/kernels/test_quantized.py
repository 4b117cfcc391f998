"""Products with quantised matrices equal those with the matrices that they stand for."""

import pytest
import torch

from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.ops import Routing
from epd.kernels.reference import ExpertWeights, Kernels
from epd.kernels.select import torch_kernels
from epd.layers.linear import linear
from epd.layers.matrix import Matrix
from epd.layers.ranks import Ranks
from tests.support.quantized import FORMS, quantized

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
KERNELS = {
    "reference": lambda: REFERENCE,
    "torch": lambda: torch_kernels(CPU, torch.float32),
    "native": lambda: NativeKernels(torch.float32),
}


@pytest.fixture(params=KERNELS)
def kernels(request):
    torch.manual_seed(0)
    return KERNELS[request.param]()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [256, 75])
def test_a_product_is_that_of_the_dequantised_matrix(kernels, form, inputs):
    (gate, plain_gate), (up, plain_up) = (quantized(form, 40, inputs) for _ in range(2))
    x, bias, residual = torch.randn(5, inputs), torch.randn(80), torch.randn(5, 40)
    assert torch.equal(gate.dequantize(), plain_gate)
    assert_close(
        kernels.linear(gate, bias[:40], "gelu")(x, residual),
        REFERENCE.linear(plain_gate, bias[:40], "gelu")(x, residual),
    )
    assert_close(
        kernels.gated_linear(gate, up, bias)(x),
        REFERENCE.gated_linear(plain_gate, plain_up, bias)(x),
    )


def test_parts_of_different_formats_fuse(kernels):
    pairs = [quantized(form, 24, 256) for form in FORMS for _ in range(2)]
    pairs.insert(3, (torch.randn(7, 256) / 16,) * 2)
    biases, x = [torch.randn(len(weight)) for weight, _ in pairs], torch.randn(3, 256)
    fused = Matrix.fuse(*map(Matrix.of, [weight for weight, _ in pairs], biases))
    expected = x @ torch.cat([plain for _, plain in pairs]).T + torch.cat(biases)
    assert_close(linear(kernels, fused)(x), expected)


def test_experts_may_differ_in_format(kernels):
    shapes = (64, 128), (64, 128), (128, 64)
    experts = [[quantized(form, *shape) for shape in shapes] for form in FORMS]
    packed, plain = ([ExpertWeights(*(pair[n] for pair in e)) for e in experts] for n in (0, 1))
    routing = Routing(top_k=2, renormalise=True)
    x, logits = torch.randn(9, 128), torch.randn(9, len(FORMS))
    assert_close(
        kernels.experts(packed, "silu", routing)(x, logits),
        REFERENCE.experts(plain, "silu", routing)(x, logits),
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_the_ranks_shares_cover_a_matrix_and_remember_their_place(form, size):
    weight, plain = quantized(form, 12, 384)
    rows, seen = torch.tensor([7, 2, 3]), []
    for rank in range(size):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, size
        inputs, share = Matrix.of(weight).rows(rows).input_share(ranks)
        [part] = share.parts
        assert torch.equal(part.weight.dequantize(), plain[rows][:, inputs])
        assert torch.equal(part.weight.dequantize(), plain[part.rows][:, part.columns])
        seen += part.columns.tolist()
    assert sorted(seen) == list(range(384))
