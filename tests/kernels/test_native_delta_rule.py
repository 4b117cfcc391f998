from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.ops import CacheLayer, Call, DeltaRule, DeltaRuleWeights, Value
from epd.kernels.reference import Kernels
from tests.support.cpu import assert_close, lesser_arches, random, threads

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)


@pytest.fixture(scope="module", params=["native", *lesser_arches()])
def kernels(request):
    """The rule is in float32 whatever the model's dtype, so one dtype covers it."""
    return NativeKernels(torch.float16, request.param)


def weights_of(key_heads=2, group=2, key_dim=16, value_dim=80, taps=4):
    heads = key_heads * group
    return DeltaRuleWeights(
        key_heads=key_heads,
        value_heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv=random(taps, 2 * key_heads * key_dim + heads * value_dim),
        decay_rate=-random(heads).exp() / 8,
        decay_bias=random(heads + 1)[1:],
        gain=random(value_dim),
        eps=1e-2,  # a smaller one magnifies the rounding in a head whose output is near zero
    )


def rows_of(w, count):
    return random(count, w.conv.shape[1] + w.value_heads * (w.value_dim + 2))


def pool_of(w, blocks):
    """With two layers."""
    matrices = w.value_heads * w.key_dim * w.value_dim
    return random(blocks, w.key_heads, 2, (matrices + w.conv[1:].numel()) // w.key_heads)


def assert_equals_the_reference(kernels, w, rows, slices):
    batch, pool = PagedBatch(slices, CPU), pool_of(w, 5)
    for piece in slices:
        if piece.start == 0:  # what another request left in the block must not matter
            pool[piece.blocks[0], :, 1] = torch.nan
    expected_pool = pool.clone()
    expected = REFERENCE.delta_rule(rows.clone(), w, expected_pool[:, :, 1], batch)
    actual = kernels.delta_rule(rows, w, pool[:, :, 1], batch)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(pool, expected_pool, torch.float32)


@settings(max_examples=30)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from([0, 7]), st.sampled_from([1, 2, 3, 32, 33, 70])),
        min_size=1,
        max_size=4,
    ),
    weights=st.builds(
        weights_of,
        key_heads=st.integers(1, 3),
        group=st.integers(1, 3),
        key_dim=st.sampled_from([6, 16, 128]),
        value_dim=st.sampled_from([8, 16, 80, 128]),
        taps=st.sampled_from([2, 4]),
    ),
)
def test_the_native_delta_rule_equals_the_reference(kernels, shapes, weights):
    slices = [SequenceSlice(*shape, [4 - n]) for n, shape in enumerate(shapes)]
    rows = rows_of(weights, sum(length for _, length in shapes))
    assert_equals_the_reference(kernels, weights, rows, slices)


def test_a_head_may_forget_everything_or_nothing(kernels):
    w = replace(weights_of(), decay_bias=torch.tensor([1e4, 300.0, -200.0, 0.0]))
    slices = [SequenceSlice(3, 1, [0]), SequenceSlice(3, 2, [1])]
    assert_equals_the_reference(kernels, w, rows_of(w, 3), slices)


@pytest.mark.parametrize(("key_dim", "value_dim", "in_c"), [(16, 32, True), (16, 6, False)])
def test_only_odd_sizes_are_left_to_torch(kernels, key_dim, value_dim, in_c):
    w = weights_of(key_dim=key_dim, value_dim=value_dim)
    x, out = Value(rows_of(w, 1).shape[1]), Value(w.value_heads * value_dim)
    [op] = kernels.compile([DeltaRule((x,), (out,), CacheLayer("state", 0), w)], [out])
    assert isinstance(op, Call) == in_c


@settings(max_examples=10)
@given(cuts=st.sets(st.integers(1, 79), max_size=6), thread_count=st.sampled_from([1, 5]))
def test_a_sequence_is_the_same_to_the_bit_however_it_is_split_and_batched(
    kernels, cuts, thread_count
):
    w = weights_of()
    rows, other, whole, split = rows_of(w, 80), rows_of(w, 3), pool_of(w, 2), pool_of(w, 2)
    alone = PagedBatch([SequenceSlice(0, 80, [1])], CPU)
    expected, parts = kernels.delta_rule(rows.clone(), w, whole[:, :, 0], alone), []
    with threads(thread_count):
        for start, end in pairwise([0, *sorted(cuts), 80]):
            slices = [SequenceSlice(9, 3, [0]), SequenceSlice(start, end - start, [1])]
            both = torch.cat([other, rows[start:end]])
            parts.append(kernels.delta_rule(both, w, split[:, :, 0], PagedBatch(slices, CPU))[3:])
    assert torch.equal(torch.cat(parts), expected)
    assert torch.equal(split[1], whole[1])
