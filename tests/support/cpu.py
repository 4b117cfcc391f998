"""The instruction sets to build the C kernels for, and values to try the kernels on."""

import platform
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
_NEEDS = {"x86-64": "sse2", "haswell": "avx2", "skylake-avx512": "avx512bw"}


def lesser_arch_names():
    """Those that this CPU can run besides its own."""
    if (platform.machine(), platform.system()) != ("x86_64", "Linux"):
        return []
    flags = Path("/proc/cpuinfo").read_text().split()
    return [arch for arch, flag in _NEEDS.items() if flag in flags]


def lesser_arches():
    return [pytest.param(arch, marks=pytest.mark.slow) for arch in lesser_arch_names()]


def random(*shape, dtype=torch.float32):
    """Values that `dtype` holds exactly, in float32."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).float()


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def on_the_int8_grid(*shape):
    """Rows that int8 holds exactly, each at a scale of its own."""
    steps = (random(*shape) * 40).round().clamp(-127, 127)
    steps[..., 0] = 127
    return steps * 2.0 ** (random(*shape[:-1], 1).round() - 9)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
