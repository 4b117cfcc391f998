"""On a GPU if there is one, and otherwise in Triton's interpreter. These need no conftest."""

import pytest
import torch

from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.ops import AttentionOptions, Rotation
from epd.kernels.reference import Kernels
from tests.support.gpu import DEVICE
from tests.support.interpreter import TritonKernels, use_few_splits

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3}
if DEVICE.type == "cuda":  # the interpreter multiplies it wrongly
    TOLERANCE[torch.bfloat16] = 4e-2

pytestmark = pytest.mark.slow


@pytest.fixture(params=TOLERANCE, ids=str)
def kernels(request):
    return TritonKernels(DEVICE, request.param)


def random(kernels, *shape):
    """Values that the kernels' dtype holds exactly, in float32 on the CPU."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(kernels.dtype).float()


def rotations(kernels, rows, dim):
    angles = random(kernels, rows, dim // 2)
    return [Rotation(angles.cos().to(on), angles.sin().to(on)) for on in (CPU, DEVICE)]


def assert_close(kernels, actual, expected):
    tolerance = TOLERANCE[kernels.dtype]
    assert actual.dtype == kernels.dtype
    torch.testing.assert_close(
        actual.float().cpu(), expected, atol=tolerance, rtol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(0, 64), (37, 44), (3, 1280), (2, 3, 3584)])
def test_the_norm(kernels, shape):
    x, weight = random(kernels, *shape), random(kernels, shape[-1])
    x[:1] *= 512  # its squares are beyond float16
    actual = kernels.rms_norm(kernels.place(x), kernels.place(weight), 1e-6)
    assert_close(kernels, actual, REFERENCE.rms_norm(x, weight, 1e-6))


@pytest.mark.parametrize(("rows", "width"), [(37, 44), (2, 3424)])
def test_the_gate(kernels, rows, width):
    gate, up = random(kernels, 2, width, 16) / 8
    x, bias = random(kernels, rows, 16), random(kernels, 2 * width) / 4
    residual = random(kernels, rows, width)
    actual = kernels.gated_linear(gate, up, bias)(kernels.place(x), kernels.place(residual))
    assert_close(kernels, actual, REFERENCE.gated_linear(gate, up, bias)(x, residual))


@pytest.mark.parametrize(
    ("dim", "lengths", "rotary"),
    [(80, [64, 16, 1, 33], True), (72, [129, 5], True), (64, [65], False), (8, [3, 3], True)],
)
def test_vision_attention(kernels, dim, lengths, rotary):
    qkv = random(kernels, sum(lengths), 3 * 2 * dim)
    on_cpu, on_device = rotations(kernels, len(qkv), dim) if rotary else (None, None)
    actual = kernels.vision_attention(kernels.place(qkv), 2, lengths, on_device)
    assert_close(kernels, actual, REFERENCE.vision_attention(qkv, 2, lengths, on_cpu))


def segments_of(shapes):
    """On blocks in no order."""
    blocks = iter(torch.randperm(96, generator=torch.Generator().manual_seed(0)).tolist())
    return [SequenceSlice(at, n, [next(blocks) for _ in range(0, at + n, 16)]) for at, n in shapes]


def attend(kernels, device, qkv, gains, rotation, kv, slices):
    arguments = rotation, kv, PagedBatch(slices, device)
    if gains is None:
        return kernels.paged_attention(kernels.place(qkv), *arguments)
    options = AttentionOptions(gains=kernels.place(gains), eps=1e-6)
    return kernels.paged_attention(kernels.place(qkv), *arguments, options)


@pytest.mark.parametrize(
    ("shapes", "group", "dim", "normed"),
    [
        pytest.param([(0, 1), (15, 1), (16, 1), (127, 1), (128, 1)], 7, 128, False, id="decode"),
        pytest.param([(0, 19), (63, 2), (64, 17)], 7, 128, False, id="chunks"),
        pytest.param([(300, 1), (15, 18), (5, 1)], 4, 128, True, id="mixed and normed"),
        pytest.param([(17, 1), (30, 35)], 1, 24, False, id="no group and an odd size"),
    ],
)
def test_paged_attention_and_what_it_stores(kernels, shapes, group, dim, normed):
    slices, rows = segments_of(shapes), sum(length for _, length in shapes)
    expected_pool = torch.full((96, 2, 2, 2, 16, dim), torch.nan)  # as other requests may leave it
    for piece in slices:
        places = torch.arange(piece.start)
        slots = torch.tensor(piece.blocks)[places // 16], slice(None), 1, slice(None), places % 16
        expected_pool[slots] = random(kernels, piece.start, 2, 2, dim)
    pool = kernels.place(expected_pool)
    qkv = random(kernels, rows, 2 * (group + 2) * dim)
    gains = random(kernels, 2 * (group + 1), dim) / 2 if normed else None
    on_cpu, on_device = rotations(kernels, rows, dim)

    expected = attend(REFERENCE, CPU, qkv, gains, on_cpu, expected_pool[:, :, 1], slices)
    actual = attend(kernels, DEVICE, qkv, gains, on_device, pool[:, :, 1], slices)

    assert expected.isfinite().all()
    assert_close(kernels, actual, expected)
    assert_close(kernels, pool, expected_pool)


def test_a_context_longer_than_its_splits_at_their_least(kernels, monkeypatch):
    use_few_splits(monkeypatch)
    slices, pool = segments_of([(600, 1), (3, 1)]), random(kernels, 96, 1, 2, 16, 16)
    qkv, (on_cpu, on_device) = random(kernels, 2, 3 * 16), rotations(kernels, 2, 16)
    actual = attend(kernels, DEVICE, qkv, None, on_device, kernels.place(pool), slices)
    assert_close(kernels, actual, attend(REFERENCE, CPU, qkv, None, on_cpu, pool, slices))


def test_offsets_beyond_2_to_the_31():
    """On a CPU the pool's 4 GiB are never touched, and so take no memory."""
    kernels, far = TritonKernels(DEVICE, torch.float16), 2**31 // (2 * 2 * 16 * 16) + 2
    pool = torch.empty(far + 2, 2, 2, 16, 16, dtype=torch.float16, device=DEVICE)
    expected_pool = torch.zeros(2, *pool.shape[1:])
    for start, length in [(0, 18), (18, 1)]:
        qkv, (on_cpu, on_device) = random(kernels, length, 6 * 16), rotations(kernels, length, 16)
        near, beyond = ([SequenceSlice(start, length, [first, first + 1])] for first in (0, far))
        expected = attend(REFERENCE, CPU, qkv, None, on_cpu, expected_pool, near)
        assert_close(kernels, attend(kernels, DEVICE, qkv, None, on_device, pool, beyond), expected)
    assert_close(kernels, pool[far], expected_pool[0])
