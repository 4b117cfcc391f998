"""Split an answer's text, as it streams, into content and calls of tools."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from epd.frontend.detokenizer import overlap
from epd.frontend.template import TOOL_CALL_END, TOOL_CALL_START

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\{)')


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str


Piece = str | CallPiece


class Reader:
    """For an answer that calls nothing."""

    calls = 0

    def read(self, text: str, last: bool) -> Iterator[Piece]:
        yield text


class NamedCallReader(Reader):
    """The whole answer is the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, text: str, last: bool) -> Iterator[Piece]:
        yield CallPiece(0, None if self.calls else self._name, text)
        self.calls = 1


class CallsReader(Reader):
    """Reads `{"name": ..., "arguments": {...}}` objects: those of a forced JSON list, or those that
    a model puts between markers in its text. What turns out to be no call is content after all.
    """

    def __init__(self, marked: bool, several: bool) -> None:
        self._marked = marked
        self._several = several
        self._text = ""
        self._step = self._content if marked else self._head
        self._depth, self._in_string, self._escaped = 0, False, False

    def read(self, text: str, last: bool) -> Iterator[Piece]:
        self._text += text
        step = None
        while step != self._step:
            step = self._step
            for piece in step():
                if isinstance(piece, str) or self._several or not piece.index:
                    yield piece
        if last and self._marked and self._step in (self._content, self._head):
            yield self._text.rstrip() if self.calls else self._text

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _content(self) -> Iterator[Piece]:
        """White space next to a call is layout, so it waits to see what follows."""
        start = self._text.find(TOOL_CALL_START)
        end = start if start >= 0 else len(self._text) - overlap(self._text, TOOL_CALL_START)
        yield self._take(len(self._text[:end].rstrip()))
        if start >= 0:
            self._step = self._head

    def _head(self) -> Iterator[Piece]:
        closed = self._text.find(TOOL_CALL_END) if self._marked else -1
        match = _HEAD.match(self._text, max(self._text.find("{"), 0))
        if match and not 0 <= closed < match.start() and isinstance(name := _json(match[1]), str):
            self._take(match.end())
            self._step = self._arguments
            yield self._open(name, "")
        elif closed >= 0:  # its keys may be in another order
            block = self._take(closed + len(TOOL_CALL_END))
            self._step = self._content
            match _json(block.strip()[len(TOOL_CALL_START) : -len(TOOL_CALL_END)]):
                case {"name": str(name), **rest} if isinstance(rest.get("arguments", {}), dict):
                    yield self._open(name, json.dumps(rest.get("arguments", {})))
                case _:
                    yield block

    def _open(self, name: str, arguments: str) -> CallPiece:
        self.calls += 1
        return CallPiece(self.calls - 1, name, arguments)

    def _arguments(self) -> Iterator[Piece]:
        count = 0
        for count, character in enumerate(self._text, 1):  # noqa: B007
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self._step = self._tail if self._marked else self._head
                break
        if count:
            yield CallPiece(self.calls - 1, None, self._take(count))

    def _tail(self) -> Iterator[Piece]:
        if (closed := self._text.find(TOOL_CALL_END)) >= 0:
            self._take(closed + len(TOOL_CALL_END))
            self._step = self._content
        yield from ()


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
