"""Quantised products: on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch

from epd.kernels.ops import Routing
from epd.kernels.quantized import Quantized
from epd.kernels.reference import ExpertWeights
from tests.support.gpu import DEVICE, launches, no_waiting, record
from tests.support.interpreter import (
    REFERENCE,
    TritonKernels,
    assert_close,
    each_dtype,
    interpreted,
    random,
)
from tests.support.quantized import FORMS, quantized

pytestmark = pytest.mark.slow

FP8 = torch.float8_e4m3fn
META = torch.device("meta")
ROUTING = Routing(top_k=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight_only(kernels):
    own = TritonKernels(kernels.device, kernels.dtype)
    own.multiplies_fp8 = False
    return own


@pytest.fixture
def fp8_kernels(monkeypatch):
    """As on sm_89. The interpreter rounds to FP8 wrongly, so there torch converts for it."""
    if DEVICE.type == "cuda":
        if not (kernels := TritonKernels(DEVICE, torch.bfloat16)).multiplies_fp8:
            pytest.skip("this GPU has no FP8")
        return kernels
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def converted(values, source, target, rounding):
        if target.is_fp8e4nv():
            return torch.from_numpy(np.array(values)).to(FP8).view(torch.uint8).numpy()
        if source.is_fp8e4nv():
            return torch.from_numpy(np.array(values)).view(FP8).half().numpy().view(np.uint16)
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", converted)
    kernels = TritonKernels(DEVICE, torch.float16)
    kernels.multiplies_fp8 = True
    return kernels


def on_the_fp8_grid(rows, inputs, group):
    """Inputs that rounding to FP8 leaves as they are, at a scale for each row and group."""
    x = (torch.randn(rows, inputs) * 100).clamp(-448, 448).to(FP8).float()
    x[:, ::128] = 448
    scales = 2.0 ** torch.randint(-9, -6, (rows, -(-inputs // group)))
    return x * scales[:, torch.arange(inputs) // group]


def mixed_experts(forms, inner, outer):
    """The first expert was left in 16 bits."""
    shapes = (inner, outer), (inner, outer), (outer, inner)
    dense = ExpertWeights(*(torch.randn(shape).half().float() / 16 for shape in shapes))
    return [dense, *(ExpertWeights(*(quantized(f, *shape)[0] for shape in shapes)) for f in forms)]


@pytest.mark.parametrize("form", FORMS)
@each_dtype
def test_a_product_is_that_of_the_dequantised_matrix(kernels, form):
    for rows, outputs, inputs in [(17, 33, 139), (65, 16, 64), (0, 16, 64)]:
        (weight, plain), x = quantized(form, outputs, inputs), random(kernels, rows, inputs)
        bias, residual = random(kernels, outputs), random(kernels, rows, outputs)
        linear = weight_only(kernels).linear(weight, bias, "silu")
        expected = REFERENCE.linear(plain, bias, "silu")(x, residual)
        assert_close(kernels, linear(kernels.place(x), kernels.place(residual)), expected)


@each_dtype
def test_a_gated_product_with_groups_that_straddle_tiles(kernels):
    values = torch.randint(256, (2, 16, 40), dtype=torch.uint8)
    zeros = torch.randint(16, (16, 4), dtype=torch.uint8)
    gate, up = (Quantized(own, torch.rand(16, 4) / 50, 80, 24, zeros) for own in values)
    x = random(kernels, 3, 80)
    actual = kernels.gated_linear(gate, up)(kernels.place(x))
    assert_close(kernels, actual, REFERENCE.gated_linear(gate, up)(x))


def test_float32_reads_every_fp8_value_exactly_and_rounds_no_input():
    kernels = TritonKernels(DEVICE, torch.float32)
    codes = torch.tensor([[code] for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    linear = kernels.linear(Quantized(codes.view(FP8), torch.ones(len(codes), 1), 1, 1))
    x = torch.tensor([[1 + 2.0**-19]])
    assert torch.equal(linear(kernels.place(x)).cpu(), x * codes.view(FP8).float().T)


@pytest.mark.parametrize(
    ("form", "rows", "outputs", "inputs"),
    [
        ("fp8-block", 17, 33, 300),
        ("fp8-block", 65, 16, 256),
        ("fp8-channel", 3, 33, 200),
        ("fp8-channel", 3, 32, 272),
    ],
)
def test_fp8_multiplies_natively(fp8_kernels, form, rows, outputs, inputs):
    weight, plain = quantized(form, outputs, inputs)
    x = on_the_fp8_grid(rows, inputs, weight.group_size)
    linear = fp8_kernels.linear(weight)
    assert_close(fp8_kernels, linear(fp8_kernels.place(x)), x @ plain.T)
    x = random(fp8_kernels, rows, inputs)
    error = (linear(fp8_kernels.place(x)).cpu() - x @ plain.T).norm() / (x @ plain.T).norm()
    assert 0.01 < error < 0.04  # three bits of mantissa give about 0.027


@interpreted
def test_torch_multiplies_fp8_by_channel_where_it_can(fp8_kernels, monkeypatch):
    """torch checks the arguments on the meta device, and a plain product stands in for cuBLAS."""
    scaled_mm, calls = torch._scaled_mm, []

    def stand_in(a, b, a_scales, b_scales, out_dtype):
        calls.append(
            scaled_mm(*(t.to(META) for t in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
        )
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", stand_in)
    monkeypatch.setattr("epd.kernels.cuda.quantized._torch_scales_rows", lambda *_: True)
    (weight, plain), x = quantized("fp8-channel", 32, 272), on_the_fp8_grid(3, 272, 272)
    assert_close(fp8_kernels, fp8_kernels.linear(weight)(fp8_kernels.place(x)), x @ plain.T)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("rows", "forms"),
    [
        (5, ["fp8-block", "int4-ordered", "int8-group-zeros", "int4-ordered"]),
        (65, ["int4-group"]),
        (0, ["int4-group"]),
    ],
)
@each_dtype
def test_experts_may_differ_in_format(kernels, rows, forms):
    experts, x = mixed_experts(forms, 40, 64), random(kernels, rows, 64)
    logits = torch.rand(rows, len(experts)).argsort() / 2
    mlps = weight_only(kernels).experts(experts, "silu", ROUTING)
    expected = REFERENCE.experts(experts, "silu", ROUTING)(x, logits)
    assert_close(kernels, mlps(kernels.place(x), kernels.place(logits)), expected)


def test_fp8_experts_multiply_natively(fp8_kernels):
    experts, x = mixed_experts(["fp8-block"] * 3, 32, 160)[1:], random(fp8_kernels, 4, 160)
    logits = torch.rand(4, 3).argsort() / 2
    actual = fp8_kernels.experts(experts, "silu", ROUTING)(*map(fp8_kernels.place, (x, logits)))
    expected = REFERENCE.experts(experts, "silu", ROUTING)(x, logits)
    assert 0.01 < (actual.cpu() - expected).norm() / expected.norm() < 0.08


@interpreted
def test_a_replay_follows_a_new_routing():
    experts, outputs = mixed_experts(["int4-ordered"] * 2, 32, 64), []
    mlps = TritonKernels(DEVICE, torch.float32).experts(experts, "silu", ROUTING)
    x, logits = torch.randn(2, 64), torch.tensor([[0.0, 1, 2]] * 2)
    replay = record(lambda: outputs.append(mlps(x, logits)))
    x.normal_(), logits.neg_()
    replay()
    expected = REFERENCE.experts(experts, "silu", ROUTING)(x, logits)
    torch.testing.assert_close(outputs[0], expected, atol=3e-5, rtol=3e-5)


def test_no_product_waits_for_the_device_or_is_handed_a_tensor_of_the_host():
    kernels, experts = TritonKernels(META, torch.bfloat16), mixed_experts(FORMS, 32, 64)
    mlps = kernels.experts(experts, "silu", ROUTING)
    linears, handed = [kernels.linear(expert.gate, torch.ones(32)) for expert in experts], []
    x, logits = map(kernels.place, (torch.ones(2, 64), torch.ones(2, len(experts))))
    with no_waiting(), launches(lambda _, arguments: handed.extend(arguments)):
        for linear in linears:
            linear(x)
        mlps(x, logits)
    assert {each.device for each in handed if torch.is_tensor(each)} == {META}
