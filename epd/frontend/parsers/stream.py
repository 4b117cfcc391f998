"""Text that arrives in pieces, for parsers that are written as if they had all of it."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")

# A generator that yields whenever it needs more text, and returns a T. Call it with `yield from`.
Parsing = Generator[None, None, T]
Sink = Callable[[str], None]

_BLANK = re.compile(r"\s*")


class TextStream:
    """No method's result depends on where the pieces were cut.

    Unread text is never longer than a marker when the next piece comes, so the work for a piece
    does not grow with the text before it.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self.recording: list[str] | None = None  # if a list, all that is read is added to it

    def feed(self, text: str, last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._ended = last

    def peek(self) -> Parsing[str]:
        """The next character, which stays unread. It is empty at the end of the text."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def comes_next(self, marker: str) -> Parsing[bool]:
        while (ahead := self._text[self._position : self._position + len(marker)]) != marker:
            if self._ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def skip(self, marker: str) -> Parsing[bool]:
        """Read `marker` if it comes next."""
        if found := (yield from self.comes_next(marker)):
            self._read_to(self._position + len(marker))
        return found

    def skip_blanks(self) -> Parsing[None]:
        while (yield from self.peek()).isspace():
            blanks = _BLANK.match(self._text, self._position)
            self._read_to(blanks.end() if blanks else self._position + 1)

    def skip_blanks_and(self, marker: str) -> Parsing[bool]:
        yield from self.skip_blanks()
        return (yield from self.skip(marker))

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Parsing[str | None]:
        """Pass text to `sink` up to the first of `markers`, which is returned and stays unread.

        Returns None if the text ends first.
        """
        whole, partial, longest = _patterns(markers)
        while True:
            # A marker may begin in the last few characters, and end in the next piece.
            tail = max(self._position, len(self._text) - longest)
            begun = None if self._ended else partial.search(self._text, tail)
            certain = begun.start() if begun else len(self._text)
            found = whole.search(self._text, self._position)
            if found and found.start() < certain:
                sink(self._read_to(found.start()))
                return found[0]
            sink(self._read_to(certain))
            if self._ended:
                return None
            yield

    def read_until(self, markers: tuple[str, ...]) -> Parsing[str]:
        pieces: list[str] = []
        yield from self.copy_until(markers, pieces.append)
        return "".join(pieces)

    def _read_to(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self.recording is not None:
            self.recording.append(text)
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any marker, for the start of a marker at the text's end, and the longest's length."""
    ordered = sorted(markers, key=len, reverse=True)
    starts = [re.escape(marker[:n]) + r"\Z" for marker in markers for n in range(1, len(marker))]
    whole = "|".join(map(re.escape, ordered))
    return re.compile(whole), re.compile("|".join(starts) or "(?!)"), len(ordered[0])
