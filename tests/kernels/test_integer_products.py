"""Products whose weights and inputs are both rounded to integers, in each format."""

from copy import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.kernels.cpu.arena import Arena
from epd.kernels.cpu.four_bits import FourBitCopy
from epd.kernels.cpu.integer import IntegerLinear, Integers
from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.ops import Rotation, Routing
from epd.kernels.reference import ExpertWeights, Kernels
from epd.kernels.select import decoder_kernels
from epd.layers.four_bits import takes_four_bits
from epd.layers.matrix import Matrix
from tests.support.cpu import lesser_arches, random, threads

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
# Rounding both operands to float16 errs by 3e-4. A byte's step is about 1/40 of a standard
# deviation, and the best 16 levels err by 7.5% of one.
ERRORS = {Integers.SHORTS: 2e-4, Integers.BYTES: 0.013, Integers.NIBBLES: 0.09}
INPUT_ERRORS = ERRORS | {Integers.NIBBLES: ERRORS[Integers.BYTES]}

each_format = pytest.mark.parametrize("integers", Integers, ids=lambda each: each.name.lower())


@pytest.fixture(scope="module", params=["native", *lesser_arches()])
def kernels(request):
    return NativeKernels(torch.float16, request.param, integers=True)


def pack(kernels, integers, *weights, bias=None, activation="none"):
    return IntegerLinear(kernels._c, kernels._arena, weights, bias, activation, integers)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@each_format
@settings(max_examples=25)
@given(
    rows=st.sampled_from([8, 9, 13, 200]),
    inputs=st.sampled_from([16, 32, 70, 128, 331]),
    outputs=st.integers(40, 150),
)
def test_a_product_errs_only_by_its_rounding(kernels, integers, rows, inputs, outputs):
    x, (gate, up) = random(rows, inputs), random(2, outputs, inputs) / inputs**0.5
    bias, residual = random(2 * outputs) / 4, random(rows, outputs) / 4
    plain = pack(kernels, integers, up, bias=bias[outputs:])
    gated = pack(kernels, integers, gate, up, bias=bias, activation="silu")

    expected = REFERENCE.linear(up, bias[outputs:])(x)
    assert error(plain(x, residual) - residual, expected) < ERRORS[integers]
    # A gate multiplies two results, and is steeper than a line.
    assert error(gated(x), REFERENCE.gated_linear(gate, up, bias)(x)) < 2 * ERRORS[integers]


@each_format
def test_rows_are_read_back_as_the_product_uses_them(kernels, integers):
    table, x, indices = random(70, 100), random(9, 100), torch.arange(70).flip(0)
    linear = pack(kernels, integers, table)
    rows = linear.rows(indices)
    assert error(rows, table[indices]) < ERRORS[integers]
    assert error(linear(x)[:, indices], x @ rows.T) < INPUT_ERRORS[integers]
    for index in (-1, 70):
        with pytest.raises(IndexError):
            linear.rows(torch.tensor([3, index]))


@each_format
def test_a_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(kernels, integers):
    linear, x = pack(kernels, integers, random(130, 300)), random(400, 300)
    with threads(3):
        whole = linear(x)
    for rows in range(15):  # each count of rows in a pass has code of its own
        assert torch.equal(linear(x[7 : 7 + rows]), whole[7 : 7 + rows]), rows


@each_format
def test_no_sum_overflows_where_inputs_and_weights_point_the_same_way(kernels, integers):
    """That sum is the largest. Signs and single inputs are the extremes before or after mixing."""
    few = random(64, 256) * (random(65, 256)[1:] > 1.6)
    weight = torch.cat([random(64, 256), random(64, 256).sign(), torch.eye(256), few])
    weight = torch.cat([weight, torch.ones(1, 256)])
    linear = pack(kernels, integers, weight)
    rounded = linear.rows(torch.arange(len(weight)))
    for x in (rounded, -rounded):
        actual, expected = linear(x).diagonal(), (x * rounded).sum(dim=1)
        torch.testing.assert_close(actual, expected, atol=0, rtol=INPUT_ERRORS[integers])


@each_format
def test_zeros_stay_zero_and_no_number_stays_so(kernels, integers):
    weight, x = random(3, 200), random(4, 200)
    weight[1], weight[:, 32:64], x[1], x[2, 77], x[3, 199] = 0, 0, 0, torch.nan, torch.inf
    y = pack(kernels, integers, weight)(x)
    assert y[1].tolist() == [0, 0, 0]
    assert y[0, 1].abs() < 1e-12
    assert y[2].isnan().all()
    assert not y[3].isfinite().any()


@each_format
def test_an_outlier_coarsens_only_the_inputs_beside_it(kernels, integers):
    weight, x = random(64, 512), random(8, 512)
    weight[:, :128], x[:, 5] = 0, 1e4
    assert error(pack(kernels, integers, weight)(x), x @ weight.T) < ERRORS[integers]


@pytest.mark.parametrize("integers", [Integers.BYTES, Integers.NIBBLES])
def test_large_inputs_with_small_weights_cost_little(kernels, integers):
    """Trained models have such inputs. Rounded as they are, they would err five times as much."""
    sizes = torch.ones(256).index_fill_(0, torch.arange(0, 256, 32), 30)
    weight, x = random(64, 256) / sizes, random(8, 256) * sizes
    assert error(pack(kernels, integers, weight)(x), x @ weight.T) < 1.6 * ERRORS[integers]


@pytest.mark.parametrize("integers", [Integers.SHORTS, Integers.BYTES])
def test_a_four_bit_copy_is_made_from_integers_too(kernels, integers):
    x, dense = random(8, 200), pack(kernels, integers, random(70, 200), bias=random(70))
    assert 0.01 < error(FourBitCopy(dense, Arena(), None)(x), dense(x)) < ERRORS[Integers.NIBBLES]


def test_experts_multiply_integers(kernels):
    experts = [ExpertWeights(*random(2 + n, 48, 160)[:2] / 13, random(160, 48)) for n in range(4)]
    ours, theirs = (k.experts(experts, "silu", Routing(top_k=2)) for k in (kernels, REFERENCE))
    x, logits = random(20, 160), random(20, 4)
    assert error(ours(x, logits), theirs(x, logits)) < 3 * ERRORS[Integers.SHORTS]


@pytest.fixture(scope="module")
def attend(kernels):
    """In integers, even where the CPU would not choose them."""
    (own := copy(kernels))._attends_in_integers = True
    return own.vision_attention


@settings(max_examples=25)
@given(
    lengths=st.lists(st.sampled_from([1, 5, 16, 72, 73, 300]), min_size=1, max_size=3),
    head_dim=st.sampled_from([4, 31, 64, 72, 80]),
    turned=st.booleans(),
)
def test_vision_attention_errs_less_than_float16_would(attend, lengths, head_dim, turned):
    qkv, angles = random(sum(lengths), 6 * head_dim), random(sum(lengths), head_dim // 2)
    rotation = Rotation(angles.cos(), angles.sin()) if turned and head_dim % 2 == 0 else None
    expected = REFERENCE.vision_attention(qkv.clone(), 2, lengths, rotation)
    assert error(attend(qkv, 2, lengths, rotation), expected) < 4e-4


@pytest.mark.parametrize("size", [0.0, 1.0, -300.0])
def test_vision_attention_to_equal_keys_and_values_does_not_overflow(attend, size):
    out = attend(torch.full((200, 3 * 64), size), 1, [200], None)
    torch.testing.assert_close(out, torch.full((200, 64), size), atol=0, rtol=2e-4)


def test_a_narrow_decoder_has_four_bits_only_in_its_earlier_gated_products():
    def choices(width):
        (own := Kernels(torch.device("cpu"), torch.float16)).int4 = True
        of = partial(torch.empty, device="meta")
        mlp, late = (Matrix.of(of(4 * width, width), module=f"layers.{n}.mlp") for n in (7, 8))
        router = Matrix.of(of(8, width), module="layers.0.mlp.gate")
        qkv = Matrix.fuse(Matrix.of(of(width, width)), Matrix.of(of(128, width)))
        cases = (mlp, True), (late, True), (qkv, False), (router, False)
        return [takes_four_bits(own, *case, layers=10) for case in cases]

    assert choices(576) == [True, False, False, False]
    assert choices(2048) == [True, True, True, False]


def test_int8_rounds_inputs_too_but_leaves_a_router_in_16_bits():
    int8 = decoder_kernels(torch.device("cpu"), torch.float16, "int8")
    if not int8.rounds_inputs:
        pytest.skip("this CPU multiplies bytes no faster")
    x, weight = random(8, 256), random(64, 256)
    assert 0.003 < error(int8.linear(weight)(x), x @ weight.T) < ERRORS[Integers.BYTES]
    assert error(int8.linear(weight[:32])(x), x @ weight[:32].T) < ERRORS[Integers.SHORTS]
