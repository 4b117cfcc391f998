"""TritonKernels, on a GPU or in Triton's interpreter. Without Triton, a test module is skipped."""

import pytest

from tests.support.gpu import DEVICE

TritonKernels = pytest.importorskip("epd.kernels.cuda.kernels").TritonKernels

interpreted = pytest.mark.skipif(DEVICE.type != "cpu", reason="this runs Triton on CPU tensors")


def _patch_once_a_launch():
    """The interpreter searches Triton's modules anew at each call of a helper or a reduction.

    That is most of its time, and finds nothing after the first call from the same module.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if DEVICE.type == "cpu":
    _patch_once_a_launch()


def use_few_splits(monkeypatch):
    """As in a large batch. The interpreter takes long even over splits that have no tokens."""
    monkeypatch.setattr("epd.kernels.cuda.kernels._PROGRAMS", 1)
