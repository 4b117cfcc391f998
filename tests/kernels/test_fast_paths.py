import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.kernels.batch import PagedBatch, Segment
from epd.kernels.native.ops import NativeKernels
from epd.kernels.reference import Kernels, Rotation
from epd.kernels.select import decoder_kernels, tower_kernels
from tests.support.cpu import lesser_arch_names

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def builds():
    """This CPU's own build, and each lesser instruction set that it can also run."""
    for dtype in TOLERANCE:
        yield pytest.param((dtype, "native"), id=f"{dtype}-native")
        for arch in lesser_arch_names():
            yield pytest.param((dtype, arch), id=f"{dtype}-{arch}", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=list(builds()))
def native(request):
    return NativeKernels(*request.param)


def random(*shape, dtype=torch.float32):
    """Values that `dtype` holds exactly, in float32."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).float()


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


@given(
    rows=st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 16, 200]),
    inputs=st.integers(1, 80),
    outputs=st.integers(1, 150),
    extras=st.booleans(),
)
def test_native_products_equal_the_reference(native, rows, inputs, outputs, extras):
    x = random(rows, inputs, dtype=native.dtype)
    gate, up = (random(2, outputs, inputs) / inputs**0.5).to(native.dtype).float()
    bias, residual = (random(outputs), random(rows, outputs)) if extras else (None, None)
    for build in (lambda k: k.linear(up, bias), lambda k: k.gated_linear(gate, up)):
        assert_close(build(native)(x, residual), build(REFERENCE)(x, residual), torch.float32)


def test_a_native_row_is_the_same_to_the_bit_alone_and_in_a_batch(native):
    linear, x = native.linear(random(70, 96)), random(23, 96)
    assert torch.equal(linear(x), torch.cat([linear(row[None]) for row in x]))


def test_the_gate_saturates_without_overflow(native):
    gated = native.gated_linear(torch.eye(2), torch.ones(2, 2))
    result = gated(torch.tensor([[1024.0, -512.0]]))
    assert result[0].tolist() == pytest.approx([1024.0 * 512, 0.0])


@given(rows=st.integers(1, 5), width=st.integers(1, 70))
def test_native_norm_equals_the_reference(native, rows, width):
    arguments = random(rows, width), random(width), 1e-5
    assert_close(native.rms_norm(*arguments), REFERENCE.rms_norm(*arguments), torch.float32)


@settings(max_examples=25)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from([0, 1, 15, 16, 17, 255, 300]), st.sampled_from([1, 2, 16, 21])),
        min_size=1,
        max_size=3,
    ),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    head_dim=st.sampled_from([16, 24, 64, 80, 128]),
)
def test_native_attention_equals_the_reference(native, shapes, group, head_dim):
    blocks = torch.randperm(64, generator=torch.Generator().manual_seed(0)).tolist()
    segments = [Segment(*shape, blocks[i * 21 : i * 21 + 21]) for i, shape in enumerate(shapes)]
    batch = PagedBatch(segments, CPU)
    pool = random(64, 2, 2, 2, 16, head_dim).to(native.dtype)
    for segment in segments:  # what another request left in the last block must not matter
        pool[segment.blocks[segment.end // 16], :, :, :, segment.end % 16 :] = torch.nan
    rows = len(batch.indices)
    qkv, angles = random(rows, 2 * (group + 2) * head_dim), random(rows, head_dim // 2)
    rotation = Rotation(angles.cos(), angles.sin())
    expected_pool = pool.clone()

    expected = REFERENCE.paged_attention(qkv.clone(), rotation, expected_pool[:, :, 1], batch)
    actual = native.paged_attention(qkv, rotation, pool[:, :, 1], batch)

    assert_close(actual, expected, native.dtype)
    assert_close(pool.nan_to_num(9), expected_pool.nan_to_num(9).float(), native.dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("activation", ["none", "gelu", "gelu_tanh", "quick_gelu"])
def test_packed_products_equal_the_reference(dtype, activation):
    kernels = tower_kernels(CPU, dtype)
    x, residual = random(33, 64, dtype=dtype), random(33, 40, dtype=dtype)
    arguments = random(40, 64, dtype=dtype) / 8, random(40, dtype=dtype), activation
    actual = kernels.linear(*arguments)(x.to(kernels.compute), residual.to(kernels.compute))
    assert_close(actual, REFERENCE.linear(*arguments)(x, residual), dtype)


def test_without_a_compiler_the_decoder_takes_the_torch_path_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not isinstance(decoder_kernels(CPU, torch.float32), NativeKernels)
    assert "no-such-compiler was not found" in caplog.text
