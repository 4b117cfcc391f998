"""Gated DeltaNet: on a GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.ops import DeltaRuleWeights
from tests.support.gpu import DEVICE
from tests.support.interpreter import CPU, REFERENCE, assert_close, each_dtype, random

pytestmark = pytest.mark.slow


def weights_of(kernels, key_heads, value_heads, key_dim, value_dim, taps):
    """From a head that forgets within a token to one that hardly forgets."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    return DeltaRuleWeights(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv=random(kernels, taps, channels) / 2,
        decay_rate=-torch.logspace(0.5, -3, value_heads),
        decay_bias=random(kernels, value_heads),
        gain=random(kernels, value_dim) / 4,
        eps=1e-3,
    )


def compare(kernels, shapes, w, change=None):
    """Slices of (start, length), on the second of two layers. Unused state holds NaN."""
    taps, channels = w.conv.shape
    size = (w.value_heads * w.key_dim * w.value_dim + (taps - 1) * channels) // w.key_heads
    expected_pool = torch.full((len(shapes) + 1, w.key_heads, 2, size), torch.nan)
    slices = [SequenceSlice(at, n, [len(shapes) - i]) for i, (at, n) in enumerate(shapes)]
    for piece in slices:
        if piece.start:
            expected_pool[piece.blocks[0], :, 1] = random(kernels, w.key_heads, size).roll(
                piece.end
            )
    pool = expected_pool.to(DEVICE, copy=True)
    rows = random(kernels, sum(n for _, n in shapes), channels + w.value_heads * (w.value_dim + 2))
    if change:
        change(rows)
    names = "conv", "decay_rate", "decay_bias", "gain"
    placed = replace(w, **{name: getattr(w, name).to(DEVICE) for name in names})

    batch = PagedBatch(slices, DEVICE)
    actual = kernels.delta_rule(kernels.place(rows), placed, pool[:, :, 1], batch)
    expected = REFERENCE.delta_rule(rows, w, expected_pool[:, :, 1], PagedBatch(slices, CPU))

    assert expected.isfinite().all()
    assert_close(kernels, actual, expected)
    assert_close(kernels, pool, expected_pool, torch.float32)


@pytest.mark.parametrize(
    ("shapes", "sizes"),
    [
        pytest.param([(0, 1), (1, 1), (90, 1)], (2, 4, 16, 16, 4), id="decode"),
        pytest.param([(0, 2), (5, 2), (7, 64), (0, 130)], (1, 2, 16, 16, 4), id="chunks"),
        pytest.param([(9, 1), (3, 35), (4, 1)], (2, 6, 12, 20, 3), id="mixed and odd sizes"),
        pytest.param([(9, 1), (3, 66)], (1, 1, 128, 128, 4), id="published head"),
    ],
)
@each_dtype
def test_the_delta_rule_and_the_state_that_it_leaves(kernels, shapes, sizes):
    compare(kernels, shapes, weights_of(kernels, *sizes))


@each_dtype
def test_a_chunk_of_equal_keys_at_full_strength_is_solved(kernels):
    """As in a blank picture. The powers of this chunk's triangular matrix reach 1e17."""

    def repeat_the_first_row(rows):
        rows[0, -4:-2] = 9
        rows[1:] = rows[0]

    compare(kernels, [(0, 70)], weights_of(kernels, 1, 2, 16, 16, 4), repeat_the_first_row)
