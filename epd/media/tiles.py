"""Carry out a recipe on one picture: resize it, and write its tiles where they are wanted."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise

import numpy as np

from epd.kernels.cpu.build import BuildError
from epd.kernels.cpu.resize import FILTERS, Pixels, Resizer, cached_filter
from epd.media.deadline import Deadline
from epd.media.image import Picture
from epd.models.recipe import Resample, Size, Tile, height_goes_first

logger = logging.getLogger(__name__)

_BAND_PIXELS = 1 << 19  # of a band's input or output: about what stays in a core's cache
_BAND_ROWS = 64  # at least, because neighbouring bands each resize the rows that they share

Cut = tuple[Tile, Pixels]  # a tile, and its place in the export buffer: [height, width, 3]
_Rows = Callable[[int, int], Pixels]


class Cutter:
    """The reference implementation, through pillow."""

    def cut(
        self, picture: Picture, cuts: Sequence[Cut], resample: Resample, deadline: Deadline
    ) -> None:
        resized: dict[tuple[Size, ...], Picture] = {(): picture}
        for tile, target in cuts:
            for depth, size in enumerate(tile.resizes):
                if (chain := tile.resizes[: depth + 1]) not in resized:
                    deadline.check()
                    resized[chain] = resized[chain[:-1]].resize(size, resample.filter)
            box = tile.left, tile.top, tile.left + tile.size.width, tile.top + tile.size.height
            target[:] = np.asarray(resized[tile.resizes].crop(box))[:, :, :3]


class BandCutter(Cutter):
    """pillow's bytes, from C. Each band of rows is resized and written while in the CPU's cache."""

    def __init__(self, resizer: Resizer, threads: Executor) -> None:
        self._resizer = resizer
        self._threads = threads

    def cut(
        self, picture: Picture, cuts: Sequence[Cut], resample: Resample, deadline: Deadline
    ) -> None:
        if resample.filter not in FILTERS:
            return super().cut(picture, cuts, resample, deadline)

        def rows(start: int, end: int) -> Pixels:
            data = picture.crop((0, start, picture.width, end)).tobytes("raw", "RGBX")
            return np.frombuffer(data, np.uint8).reshape(end - start, -1, 4)

        chains = [(_steps(Size(*picture.size), cut[0]), cut) for cut in cuts]
        return self._descend(rows, Size(*picture.size), chains, resample, deadline)

    def _descend(
        self,
        rows: _Rows,
        size: Size,
        chains: list[tuple[list[Size], Cut]],
        resample: Resample,
        deadline: Deadline,
    ) -> None:
        """Run each distinct next resize. Its whole result is kept only if another follows."""
        groups = defaultdict(list)
        for (step, *rest), cut in chains:
            groups[step].append((rest, cut))
        for step, group in groups.items():
            cuts = [cut for rest, cut in group if not rest]
            later = [(rest, cut) for rest, cut in group if rest]
            whole = np.empty((step.height, step.width, 4), np.uint8) if later else None
            for cut in cuts:
                _blacken_margins(cut, step)
            resized = self._resized(rows, size, step, resample)
            self._each_band(partial(self._band, resized, cuts, whole, deadline), size, step)
            if whole is not None:
                self._descend(partial(_rows_of, whole), step, later, resample, deadline)

    def _each_band(self, band: Callable[[int, int], None], size: Size, step: Size) -> None:
        a_row = max(size.width * size.height // step.height, step.width)
        height = max(_BAND_PIXELS // a_row, _BAND_ROWS)
        if height >= step.height:
            return band(0, step.height)
        starts = range(0, step.height, height)
        bands = [self._threads.submit(band, y, min(y + height, step.height)) for y in starts]
        # Wait for every band before raising: none may write to the buffer once it is released.
        for error in [future.exception() for future in bands]:
            if error:
                raise error
        return None

    def _band(
        self,
        resized: _Rows,
        cuts: list[Cut],
        whole: Pixels | None,
        deadline: Deadline,
        start: int,
        end: int,
    ) -> None:
        deadline.check()
        pixels = resized(start, end)
        if whole is not None:
            whole[start:end] = pixels
        for tile, target in cuts:
            top, bottom = max(tile.top, start), min(tile.top + tile.size.height, end)
            left, right = max(tile.left, 0), min(tile.left + tile.size.width, pixels.shape[1])
            if top < bottom and left < right:
                self._resizer.pack(
                    pixels[top - start : bottom - start, left:right],
                    target[
                        top - tile.top : bottom - tile.top, left - tile.left : right - tile.left
                    ],
                )

    def _resized(self, rows: _Rows, size: Size, step: Size, resample: Resample) -> _Rows:
        resizer = self._resizer

        def across(source: _Rows) -> _Rows:
            if size.width == step.width:
                return source
            filter = cached_filter(size.width, step.width, *resample)
            return lambda start, end: resizer.across(source(start, end), filter)

        def down(source: _Rows) -> _Rows:
            if size.height == step.height:
                return source
            filter = cached_filter(size.height, step.height, *resample)
            return lambda a, b: resizer.down(source(*filter.inputs_of(a, b)), filter, a, b)

        # Each pass rounds to 8 bits, so their order must be pillow's.
        return across(down(rows)) if height_goes_first(size, step) else down(across(rows))


def fastest_cutter(threads: Executor) -> Cutter:
    try:
        return BandCutter(Resizer(), threads)
    except BuildError as error:
        logger.warning("Resizing on the slower pillow path: %s", error)
        return Cutter()


def _steps(size: Size, tile: Tile) -> list[Size]:
    """The resizes that change anything. If there are none, a single step that only copies."""
    return [step for before, step in pairwise([size, *tile.resizes]) if step != before] or [size]


def _rows_of(whole: Pixels, start: int, end: int) -> Pixels:
    return whole[start:end]


def _blacken_margins(cut: Cut, size: Size) -> None:
    (tile, target), (width, height) = cut, cut[0].size
    right, bottom = size.width - tile.left - width, size.height - tile.top - height
    if min(tile.left, tile.top, right, bottom) < 0:
        target[:] = 0
