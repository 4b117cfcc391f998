"""Calls that are written in JSON, and the formats that are forced on a model that has none."""

import json

from epd.frontend.parsers.lark import Rules
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, Sink, TextStream
from epd.frontend.parsers.tool_calls import Calls, ToolFormat

_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}


class JsonList(ToolFormat):
    """The whole answer is `[{"name": "f", "arguments": {"a": 1}}, ...]`."""

    opener = "["

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        yield from read_call_list(text, calls, self.markers)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return call_object_rule(rules, name, schema)

    def calls_rule(self, rules: Rules, call: str, most: int) -> str:
        return rules.listed(call, '", "', most) + ' "]"'


class BareArguments(ToolFormat):
    """The whole answer is the arguments of one function, which the client has named."""

    opener = ""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        yield from read_arguments(text, calls, self._name, self.markers)
        while rest := (yield from text.peek()):  # such as an end token that the client asked to see
            yield from text.skip(rest)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return rules.json(schema)

    def calls_rule(self, rules: Rules, call: str, most: int) -> str:
        return call


def call_object_rule(rules: Rules, name: str, schema: Schema) -> str:
    head = f'{{"name": {json.dumps(name)}, "arguments": '
    return f'{rules.text(head)} {rules.json(schema)} "}}"'


def read_call_list(text: TextStream, calls: Calls, ends: tuple[str, ...]) -> Parsing[None]:
    """Read a list of call objects, after its opening bracket."""
    yield from read_call_object(text, calls, ends)
    while (yield from text.skip_blanks_and(",")):
        yield from read_call_object(text, calls, ends)
    yield from text.skip("]")


def read_call_object(text: TextStream, calls: Calls, ends: tuple[str, ...]) -> Parsing[None]:
    """Read `{"name": ..., "arguments": ...}`. The arguments stream if the name comes first."""
    fields: dict[str, object] = {}
    streamed, before_key = False, "{"
    while (yield from text.skip_blanks_and(before_key)):
        key, before_key = (yield from _read_value(text, ends)), ","
        if not isinstance(key, str) or not (yield from text.skip_blanks_and(":")):
            return
        yield from text.skip_blanks()
        name, is_object = fields.get("name"), (yield from text.peek()) == "{"
        if key == "arguments" and isinstance(name, str) and is_object and not streamed:
            streamed = True
            yield from read_arguments(text, calls, name, ends)
        else:
            fields[key] = yield from _read_value(text, ends)
    if (yield from text.skip("}")) and not streamed:
        name, arguments = fields.get("name"), fields.get("arguments", {})
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            calls.open(name)
            calls.write(json.dumps(arguments))
            calls.complete()


def read_arguments(
    text: TextStream, calls: Calls, name: str, ends: tuple[str, ...]
) -> Parsing[None]:
    """Read the JSON object that comes next, as the arguments of a call to `name`."""
    calls.open(name)
    if (yield from copy_json(text, calls.write, ends)):
        calls.complete()


def copy_json(text: TextStream, sink: Sink, ends: tuple[str, ...]) -> Parsing[bool]:
    """Copy the object, array or string that comes next, and say whether it was complete.

    Outside of strings, any of `ends` cuts it short.
    """
    depth = 0
    while found := (yield from text.copy_until(('"', *_DEPTH_CHANGE, *ends), sink)):
        if found in ends:
            break
        yield from text.skip(found)
        sink(found)
        if found == '"' and not (yield from _copy_rest_of_string(text, sink)):
            break
        if (depth := depth + _DEPTH_CHANGE.get(found, 0)) <= 0:
            return True
    return False


def string_piece(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _copy_rest_of_string(text: TextStream, sink: Sink) -> Parsing[bool]:
    while found := (yield from text.copy_until(('"', '\\"', "\\\\"), sink)):
        yield from text.skip(found)
        sink(found)
        if found == '"':
            return True
    return False


def _read_value(text: TextStream, ends: tuple[str, ...]) -> Parsing[object]:
    """None if what comes next is not JSON."""
    yield from text.skip_blanks()
    if (yield from text.peek()) not in ('"', "{", "["):
        return _parsed((yield from text.read_until((",", "}", *ends))))
    pieces: list[str] = []
    yield from copy_json(text, pieces.append, ends)
    return _parsed("".join(pieces))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
