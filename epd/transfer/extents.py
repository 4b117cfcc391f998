"""Arithmetic on runs of bytes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from epd.protocol.handles import Extent


def total(extents: Iterable[Extent]) -> int:
    return sum(length for _, length in extents)


def merged(extents: Iterable[Extent]) -> list[Extent]:
    """The same bytes in the same order, with neighbours joined: few large reads are faster."""
    runs: list[Extent] = []
    for start, length in extents:
        if runs and sum(runs[-1]) == start:
            runs[-1] = runs[-1][0], runs[-1][1] + length
        else:
            runs.append((start, length))
    return runs


def pair(sources: Iterable[Extent], targets: Iterable[Extent]) -> Iterator[tuple[int, int, int]]:
    """Match two lists byte for byte, until either ends. Yields source, target and length."""
    remaining = iter(targets)
    target = room = 0
    for source, length in sources:
        while length:
            while not room:
                if (following := next(remaining, None)) is None:
                    return
                target, room = following
            moved = min(length, room)
            yield source, target, moved
            source, length = source + moved, length - moved
            target, room = target + moved, room - moved


def windows(
    copies: Iterable[tuple[int, int, int]], size: int
) -> Iterator[list[tuple[int, int, int, int]]]:
    """Group copies to fit a buffer of `size`, each as source, buffer offset, target, length."""
    window, at = [], 0
    for source, target, length in copies:
        while length:
            moved = min(length, size - at)
            window.append((source, at, target, moved))
            source, at, target, length = source + moved, at + moved, target + moved, length - moved
            if at == size:
                yield window
                window, at = [], 0
    if window:
        yield window


def locate(
    payload: Sequence[Extent], copies: Iterable[tuple[int, int, int]]
) -> Iterator[tuple[int, int, int, int]]:
    """Resolve copies' offsets in `payload`. Yields extent index, address, target and length."""
    ends = list(accumulate(length for _, length in payload))
    for offset, target, length in copies:
        while length:
            index = bisect_right(ends, offset)
            left = ends[index] - offset
            moved = min(length, left)
            yield index, sum(payload[index]) - left, target, moved
            offset, target, length = offset + moved, target + moved, length - moved
