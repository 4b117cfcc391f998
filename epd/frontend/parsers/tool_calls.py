"""Split an answer's text, as it streams, into content and tool calls."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from epd.frontend.parsers.lark import Rules
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, TextStream

Functions = Mapping[str, Schema]  # the schema of each function's arguments, by its name


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str  # a call's pieces add up to a JSON object


Piece = str | CallPiece


class Calls:
    """Where a format writes the calls that it reads. An opened call cannot be taken back."""

    def __init__(self, functions: Functions, pieces: list[Piece], several: bool) -> None:
        self.opened = 0
        self.completed = 0
        self._functions = functions
        self._pieces = pieces
        self._several = several

    def open(self, name: str) -> Schema:
        """Begin a call, and return the schema of its arguments."""
        self.opened += 1
        self._add(name, "")
        return self._functions.get(name) or Schema.of({})

    def write(self, arguments: str) -> None:
        if arguments:
            self._add(None, arguments)

    def complete(self) -> None:
        self.completed += 1

    def _add(self, name: str | None, arguments: str) -> None:
        if self._several or self.opened == 1:
            self._pieces.append(CallPiece(self.opened - 1, name, arguments))


class ToolFormat(ABC):
    """How a model writes tool calls. A format has no state."""

    opener: str  # begins a call; if it is empty, the answer begins with one
    separator = ""  # between two calls
    markers: tuple[str, ...] = ()  # the format's strings that may be tokens of their own
    signature: tuple[str, ...] = ()  # a chat template with all of these strings uses the format
    name_ends: tuple[str, ...] = ()  # what ends a function's name, and so cannot be part of one

    @abstractmethod
    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        """Read what follows an opener. If no call is opened, all that was read is content."""

    @abstractmethod
    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        """The Lark expression for what follows the opener in one call of a function."""

    def calls_rule(self, rules: Rules, call: str, most: int) -> str:
        """The Lark expression for what follows the first opener in up to `most` calls."""
        return rules.listed(call, f"{rules.text(self.separator)} {rules.marker(self.opener)}", most)

    def call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


class ToolCallParser:
    """Parses one answer. It gives the same result however the text is cut into pieces."""

    def __init__(self, tool_format: ToolFormat, functions: Functions, several: bool) -> None:
        """Unless `several`, the calls after the first are dropped."""
        self._format = tool_format
        self._text = TextStream()
        self._pieces: list[Piece] = []
        self._blanks: list[str] = []  # dropped if a call follows them
        self.calls = Calls(functions, self._pieces, several)
        self._parsing = self._parse()

    def read(self, text: str, last: bool) -> list[Piece]:
        self._text.feed(text, last)
        next(self._parsing, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _parse(self) -> Parsing[None]:
        text, opener = self._text, self._format.opener
        while (yield from text.copy_until((opener,), self._content)) is not None:
            before = self.calls.opened
            block: list[str] = []
            text.recording = block
            yield from text.skip(opener)
            yield from self._format.read(text, self.calls)
            text.recording = None
            if self.calls.opened == before:
                self._content("".join(block))
            else:
                self._blanks.clear()
        if not self.calls.opened:
            self._pieces += self._blanks

    def _content(self, text: str) -> None:
        if solid := text.rstrip():
            self._pieces.append("".join(self._blanks) + solid)
            self._blanks.clear()
        if blanks := text[len(solid) :]:
            self._blanks.append(blanks)
