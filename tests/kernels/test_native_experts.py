from copy import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.kernels.ops import Routing, Value
from epd.kernels.program import Program
from epd.kernels.reference import ExpertWeights, Kernels
from epd.layers.graph import Graph
from epd.layers.matrix import Matrix
from epd.layers.ranks import Ranks
from tests.support.cpu import assert_close, on_the_int8_grid, random, threads

REFERENCE = Kernels(torch.device("cpu"), torch.float32)


def experts_of(count, width, inner, dtype=torch.float32):
    """Weights that `dtype` holds exactly."""

    def matrices(*shape):
        if dtype is torch.int8:
            return on_the_int8_grid(*shape) / 2
        return (random(*shape) / shape[-1] ** 0.5).to(dtype).float()

    gates, ups = matrices(2, count, inner, width)
    return list(map(ExpertWeights, gates, ups, matrices(count, width, inner)))


@st.composite
def cases(draw):
    """Rows, their logits, the experts' sizes, and the other arguments of `Kernels.experts`."""
    count, width, inner = (
        draw(st.integers(1, 9)),
        draw(st.integers(1, 80)),
        draw(st.integers(1, 70)),
    )
    rows = draw(st.sampled_from([0, 1, 2, 7, 30, 450]))  # the last needs several blocks
    routing = Routing(
        top_k=draw(st.integers(1, count)),
        renormalise=draw(st.booleans()),
        scales=random(count) if draw(st.booleans()) else None,
    )
    activation = draw(st.sampled_from(["silu", "gelu_tanh", "gelu"]))
    return random(rows, width), random(rows, count), (count, width, inner), (activation, routing)


@settings(max_examples=25)
@given(case=cases())
def test_native_experts_equal_the_reference(native, case):
    x, logits, sizes, settings = case
    arguments = experts_of(*sizes, native.dtype), *settings
    operands = native.dtype if native.dtype is torch.bfloat16 else torch.float32
    expected = REFERENCE.experts(*arguments)(x, logits)
    assert_close(native.experts(*arguments)(x, logits), expected, operands)


@settings(max_examples=25)
@given(case=cases())
def test_int8_experts_equal_the_reference(int8, case):
    x, logits, sizes, settings = case
    arguments = experts_of(*sizes, torch.int8), *settings
    expected = REFERENCE.experts(*arguments)(x, logits)
    assert_close(int8.experts(*arguments)(x, logits), expected, torch.float16)


def test_a_row_is_the_same_to_the_bit_alone_and_in_a_batch(native):
    mlps = native.experts(experts_of(6, 70, 40), "silu", Routing(top_k=3))
    x, logits = random(40, 70), random(40, 6)
    alone = [mlps(*row) for row in zip(x.split(1), logits.split(1), strict=True)]
    assert torch.equal(mlps(x, logits), torch.cat(alone))


def test_an_expert_that_no_row_chose_does_not_matter(native):
    experts, x, logits = experts_of(4, 32, 16), random(9, 32), random(9, 4)
    logits[:, 2] = -torch.inf
    expected = native.experts(experts, "silu", Routing(top_k=2))(x, logits)
    experts[2].down.fill_(torch.nan)
    assert torch.equal(native.experts(experts, "silu", Routing(top_k=2))(x, logits), expected)


def test_logits_that_are_no_numbers_spoil_only_their_own_row(native):
    mlps = native.experts(experts_of(5, 32, 16), "silu", Routing(top_k=2))
    x, logits = random(3, 32), random(3, 5)
    expected = mlps(x, logits)
    logits[1] = torch.nan
    actual = mlps(x, logits)
    assert actual[1].isnan().all()
    assert torch.equal(actual[::2], expected[::2])


def test_sizes_that_do_not_match_the_experts_are_refused(native):
    with pytest.raises(ValueError, match="cannot choose 3 of 2 experts"):
        native.experts(experts_of(2, 8, 8), "silu", Routing(top_k=3))
    mlps = native.experts(experts_of(2, 8, 8), "silu", Routing(top_k=1))
    with pytest.raises(ValueError, match=r"widths \[8, 2\], not \[8, 3\]"):
        mlps(random(1, 8), random(1, 3))


@pytest.mark.parametrize("rows", [1, 50])
def test_layers_of_experts_are_one_call_that_threads_may_join_late(native, rows):
    """Threads outnumber the cores, so some arrive when a later layer has the shared memory."""
    graph = Graph(native, Ranks())
    x = first = Value(48)
    for count in range(3, 11):
        normed = graph.norm(x, random(48), 1e-5)
        logits = graph.linear(normed, Matrix.of(random(count, 48)))
        experts = experts_of(count, 48, 8 * count)
        x = graph.add(x, graph.experts(normed, logits, experts, "silu", Routing(top_k=count // 2)))

    def run(program):
        program(tensors := {first: random(rows, 48)}, {})
        return tensors[x]

    in_one_call = Program(native, graph.ops, [x])
    assert len(in_one_call.ops) == 1
    (one_by_one := copy(native)).compile = lambda ops, results: ops
    with threads(1):
        expected = run(Program(one_by_one, graph.ops, [x]))
    with threads(2 * torch.get_num_threads() + 5):
        for _ in range(5):
            assert torch.equal(run(in_one_call), expected)
