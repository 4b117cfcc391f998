"""The instruction sets to build the C kernels for."""

import platform
from pathlib import Path

import pytest

_NEEDS = {"x86-64": "sse2", "haswell": "avx2", "skylake-avx512": "avx512bw"}


def lesser_arch_names():
    """Those that this CPU can run besides its own."""
    if (platform.machine(), platform.system()) != ("x86_64", "Linux"):
        return []
    flags = Path("/proc/cpuinfo").read_text().split()
    return [arch for arch, flag in _NEEDS.items() if flag in flags]


def lesser_arches():
    return [pytest.param(arch, marks=pytest.mark.slow) for arch in lesser_arch_names()]
