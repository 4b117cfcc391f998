"""The C products with quantised matrices, in every build."""

from dataclasses import replace

import pytest
import torch

from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.cpu.matrix import PackedExperts, PackedLinear
from epd.kernels.ops import Routing
from epd.kernels.quantized import Quantized
from epd.kernels.reference import ExpertWeights, Kernels
from tests.support.cpu import assert_close, random, threads
from tests.support.quantized import FORMS, quantized

REFERENCE = Kernels(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(kernels, actual, expected):
    """In 16-bit modes the inputs are rounded to 16-bit integers, which is finer than float16."""
    tolerance = 2e-5 if kernels.dtype is torch.float32 else 5e-4
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("outputs", "inputs"), [(70, 331), (1, 3), (128, 256)])
def test_products_equal_those_of_the_dequantised_matrix(native, outputs, inputs):
    x, bias, residual = random(13, inputs), random(2 * outputs), random(13, outputs)
    for form in FORMS:
        gate, plain_gate = quantized(form, outputs, inputs)
        up = replace(quantized(form, outputs, inputs)[0], order=gate.order)
        pairs = [
            (
                kernels.linear(first, bias[:outputs], "silu"),
                kernels.gated_linear(first, second, bias),
            )
            for kernels, first, second in [
                (native, gate, up),
                (REFERENCE, plain_gate, up.dequantize()),
            ]
        ]
        for ours, theirs in zip(*pairs, strict=True):
            assert isinstance(ours, PackedLinear)
            assert_near(native, ours(x, residual), theirs(x, residual))


def test_a_rows_result_does_not_depend_on_the_batch_or_the_threads(native):
    x = random(200, 300)
    for form in FORMS:
        linear = native.linear(quantized(form, 130, 300)[0])
        with threads(3):
            whole = linear(x)
        for rows in range(8):
            assert torch.equal(linear(x[:rows]), whole[:rows]), (form, rows)


def test_every_fp8_value_is_read_exactly(native):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    values = torch.stack([codes.roll(n) for n in range(4)], dim=1).view(torch.float8_e4m3fn)
    linear = native.linear(Quantized(values, torch.ones(len(values), 1), 4, 4))
    assert torch.equal(linear(torch.eye(4)), values.float().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_scales_of_any_type_and_strided_views(native, dtype):
    weight, x = quantized("int4-group-zeros", 40, 128)[0], random(3, 128)
    scales = (torch.rand(4, 40) / 50).to(dtype).T
    scales[0] = 3e-6  # a subnormal float16
    weight = replace(weight, scales=scales, values=weight.values.T.contiguous().T)[::2]
    actual, expected = native.linear(weight)(x), x @ weight.dequantize().T
    assert_near(native, actual, expected)
    assert_near(native, actual[:, 0] * 1e4, expected[:, 0] * 1e4)


@pytest.mark.parametrize("group", [4, 8, 24, 136, 256])
def test_any_group_size_with_as_many_rows_as_fill_a_block(native, group):
    values = torch.randint(-128, 128, (5, 1100), dtype=torch.int8)
    weight = Quantized(values, torch.rand(5, -(-1100 // group)) / 2000, 1100, group)
    x = random(288, 1100)
    with threads(2):
        assert_near(native, native.linear(weight)(x), x @ weight.dequantize().T)


def test_sums_cannot_overflow_zeros_stay_zero_and_no_number_stays_so(native):
    weight = Quantized(torch.full((1, 4096), -128, dtype=torch.int8), torch.ones(1, 1), 4096, 4096)
    x = torch.tensor([[3.0], [0.0], [-1e20], [1.0]]).repeat(1, 4096)
    x[3, 77] = torch.nan
    torch.testing.assert_close(
        native.linear(weight)(x), x[:, 77:78] * -128 * 4096, atol=0, rtol=1e-5, equal_nan=True
    )


def test_an_outlier_does_not_coarsen_the_inputs_of_other_groups(native):
    (weight, _), x = quantized("int4-group", 16, 512), random(1, 512)
    weight.scales[:, 0], x[0, 5] = 0, 1e5
    assert_near(native, native.linear(weight)(x), x @ weight.dequantize().T)


def test_experts_of_different_formats_run_in_one_call(native):
    experts = [ExpertWeights(*random(2, 48, 160, dtype=native.dtype) / 16, torch.eye(160, 48))]
    for form in FORMS:
        gate, up = (quantized(form, 48, 160)[0] for _ in range(2))
        experts.append(
            ExpertWeights(gate, replace(up, order=gate.order), quantized(form, 160, 48)[0])
        )
    ours, theirs = (k.experts(experts, "silu", Routing(top_k=3)) for k in (native, REFERENCE))
    assert isinstance(ours, PackedExperts)
    for rows in (1, 20):
        x, logits = random(rows, 160), random(rows, len(experts))
        assert_close(ours(x, logits), theirs(x, logits), native.dtype)


def test_the_int8_build_takes_quantised_matrices_as_they_are(int8):
    for form in FORMS:
        (weight, plain), x = quantized(form, 20, 200), random(4, 200)
        assert_near(int8, int8.linear(weight)(x), x @ plain.T)


@pytest.mark.parametrize("form", FORMS)
def test_a_packed_matrix_is_hardly_larger_than_it_came(form):
    weight = quantized(form, 256, 1024)[0]
    held = vars(NativeKernels(torch.float32).linear(weight)).values()
    given = weight.values, weight.scales, weight.zeros, weight.order
    ours, theirs = (sum(t.nbytes for t in each if torch.is_tensor(t)) for each in (held, given))
    assert weight.values.nbytes < ours <= theirs
