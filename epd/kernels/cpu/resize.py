"""Resize bands of a picture in C, to the same bytes as pillow gives. No torch here."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from epd.kernels.cpu.build import load_library

Pixels = NDArray[np.uint8]  # contiguous [row, column, 4], unless said otherwise
_Floats = NDArray[np.float64]

_BITS = 22  # as in resize.c


def _bicubic(x: _Floats) -> _Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Keyed by pillow's numbers: a filter's support, and its weight at a distance within that support.
FILTERS: dict[int, tuple[int, Callable[[_Floats], _Floats]]] = {
    1: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    2: (1, lambda x: 1 - x),
    3: (2, _bicubic),
}


class _Taps(ctypes.Structure):
    _fields_ = (*((name, c_void_p) for name in ("first", "count", "weights")), ("taps", c_int64))


class Filter:
    """Resamples an axis from `inputs` pixels to `outputs`. It widens to shrink without aliasing."""

    def __init__(self, inputs: int, outputs: int, resample: int, coarse: bool) -> None:
        """`coarse` rounds the weights so that the largest fits 16 bits, as torch does."""
        support, weigh = FILTERS[resample]
        stretch = max(inputs / outputs, 1.0)
        centres = (np.arange(outputs) + 0.5) * (inputs / outputs)
        first = (centres - support * stretch + 0.5).astype(np.int32).clip(0)
        count = (centres + support * stretch + 0.5).astype(np.int32).clip(max=inputs) - first
        taps = np.arange(count.max())
        distances = np.abs((taps + first[:, None] - centres[:, None] + 0.5) * (1 / stretch))
        weights = weigh(distances) * ((distances < support) & (taps < count[:, None]))
        weights /= weights.cumsum(axis=1)[:, -1:]
        bits = _BITS
        while coarse and int(weights.max() * (1 << bits) + 0.5) >= 1 << 15:
            bits -= 1
        fixed = (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32) << _BITS - bits
        self.outputs = outputs
        self._arrays = first, count, fixed
        self.taps = _Taps(*(array.ctypes.data for array in self._arrays), len(taps))

    def inputs_of(self, start: int, end: int) -> tuple[int, int]:
        first, count, _ = self._arrays
        return int(first[start]), int(first[end - 1] + count[end - 1])


cached_filter = lru_cache(maxsize=16)(Filter)  # all frames of a clip use the same filters


class Resizer:
    """The C calls release the GIL, so bands can run on several threads."""

    def __init__(self, arch: str = "native") -> None:
        """Raises BuildError without a compiler."""
        self._c = c = load_library(["resize.c"], [], arch)
        c.resize_across.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64]
        c.resize_down.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64]
        c.pack_rgb.argtypes = [c_void_p, c_int64, c_void_p, *[c_int64] * 3]

    def across(self, pixels: Pixels, filter: Filter) -> Pixels:
        rows, width, _ = pixels.shape
        out = np.empty((rows, filter.outputs, 4), np.uint8)
        source = ctypes.addressof(filter.taps), pixels.ctypes.data, width, rows
        if self._c.resize_across(*source, out.ctypes.data, filter.outputs):
            raise MemoryError(f"no memory to resize rows of {width} pixels")
        return out

    def down(self, pixels: Pixels, filter: Filter, start: int, end: int) -> Pixels:
        """Rows `start` to `end` of the result. `pixels` has just the rows `filter.inputs_of`."""
        width, (offset, _) = pixels.shape[1], filter.inputs_of(start, end)
        out = np.empty((end - start, width, 4), np.uint8)
        source = ctypes.addressof(filter.taps), pixels.ctypes.data, width, offset
        self._c.resize_down(*source, out.ctypes.data, start, end)
        return out

    def pack(self, pixels: Pixels, target: Pixels) -> None:
        """Copy to `target`, [row, column, 3]. Either may be a rectangle of a larger picture."""
        rows, width, _ = target.shape
        source = pixels.ctypes.data, pixels.strides[0]
        self._c.pack_rgb(*source, target.ctypes.data, target.strides[0], width, rows)
