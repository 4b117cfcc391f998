"""Gemma 4's calls: like JSON, but keys are bare, and a token quotes strings without escapes.

<|tool_call>call:f{a:1,b:[<|"|>text<|"|>]}<tool_call|>
"""

import json
from collections.abc import Callable, Iterator

from epd.frontend.parsers.json_calls import copy_json, string_piece
from epd.frontend.parsers.lark import Rules, can_be_taken_apart
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, Sink, TextStream
from epd.frontend.parsers.tool_calls import Calls, ToolFormat

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL = "call:"
_KEY_ENDS = (":", "}", _OPENER, _CLOSER)
_VALUE_ENDS = (",", "}", "]", _OPENER, _CLOSER)
_MAX_READ_DEPTH = 128  # the reader recurses
_MAX_RULE_DEPTH = 4  # deeper values are JSON, which also ends a schema that refers to itself


class Gemma4(ToolFormat):
    """JSON may stand in place of any value, for schemas that Gemma's own syntax cannot express."""

    opener = _OPENER
    markers = (_OPENER, _CLOSER, _QUOTE)
    signature = (_OPENER,)
    name_ends = ("{", "<", "\n")

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        if not (yield from text.skip_blanks_and(_CALL)):
            return
        name = (yield from text.read_until(self.name_ends)).strip()
        if name and (yield from text.peek()) == "{":
            if (yield from _copy_value(text, calls.write, calls.open(name), 0)):
                calls.complete()
            yield from text.skip_blanks_and(_CLOSER)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        value = _ValueRules(rules).of(schema) if can_be_taken_apart(schema) else rules.json(schema)
        return f"{rules.text(_CALL + name)} {value} {rules.marker(_CLOSER)}"


def _copy_value(text: TextStream, sink: Sink, schema: Schema, depth: int) -> Parsing[bool]:
    """Pass the next value to `sink` as JSON, and say whether it was complete."""

    def copy_item() -> Parsing[bool]:
        return _copy_value(text, sink, schema.items(), depth + 1)

    def copy_field() -> Parsing[bool]:
        if (key := (yield from _read_key(text))) is None:
            return False
        sink(f"{json.dumps(key, ensure_ascii=False)}: ")
        return (yield from _copy_value(text, sink, schema.property(key), depth + 1))

    if depth > _MAX_READ_DEPTH:
        return False
    if (yield from text.skip_blanks_and("{")):
        return (yield from _copy_members(text, sink, "{}", copy_field))
    if (yield from text.skip("[")):
        return (yield from _copy_members(text, sink, "[]", copy_item))
    if (yield from text.skip(_QUOTE)):
        return (yield from _copy_quoted(text, sink, schema))
    if (yield from text.peek()) == '"':
        return (yield from copy_json(text, sink, ()))
    word = (yield from text.read_until(_VALUE_ENDS)).strip()
    if complete := bool((yield from text.peek())):
        sink(schema.typed(word))
    return complete


def _copy_members(
    text: TextStream, sink: Sink, brackets: str, copy_member: Callable[[], Parsing[bool]]
) -> Parsing[bool]:
    sink(brackets[0])
    comma, more = "", True
    while not (yield from text.skip_blanks_and(brackets[1])):
        if not more:
            return False
        sink(comma)
        if not (yield from copy_member()):
            return False
        comma, more = ", ", (yield from text.skip_blanks_and(","))
    sink(brackets[1])
    return True


def _copy_quoted(text: TextStream, sink: Sink, schema: Schema) -> Parsing[bool]:
    if schema.types and "string" not in schema.types:  # such as a number in quotes
        last = schema.typed((yield from text.read_until((_QUOTE,))))
    else:
        sink(last := '"')
        yield from text.copy_until((_QUOTE,), lambda piece: sink(string_piece(piece)))
    if complete := (yield from text.skip(_QUOTE)):
        sink(last)
    return complete


def _read_key(text: TextStream) -> Parsing[str | None]:
    """With its colon."""
    if (yield from text.skip(_QUOTE)):
        key = yield from text.read_until((_QUOTE,))
        yield from text.skip(_QUOTE)
    elif (yield from text.peek()) == '"':
        pieces: list[str] = []
        yield from copy_json(text, pieces.append, ())
        try:
            key = json.loads("".join(pieces))
        except ValueError:
            return None
    else:
        key = (yield from text.read_until(_KEY_ENDS)).strip()
    return key if (yield from text.skip_blanks_and(":")) else None


class _ValueRules:
    """Lark rules for values in Gemma's syntax."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        # By a schema's id and depth. Following each reference anew would take exponential time.
        self._known: dict[tuple[int, int], str] = {}

    def of(self, schema: Schema, depth: int = 0) -> str:
        if (key := (id(schema.node), depth)) not in self._known:
            self._known[key] = self._rules.rule(*self._alternatives(schema, depth))
        return self._known[key]

    def _alternatives(self, schema: Schema, depth: int) -> Iterator[str]:
        rules, strings, others = self._rules, [], []
        for branch in schema.branches():
            if string := rules.unquoted(branch, (_QUOTE,)):
                strings.append(string)
            elif depth < _MAX_RULE_DEPTH and (rule := self._container(branch, depth + 1)):
                yield rule
            else:
                others.append(branch.node)
        if strings:
            yield f"{rules.marker(_QUOTE)} {rules.ended_by(rules.terminal(*strings), _QUOTE)}"
        if others:
            yield rules.json(schema.at({"anyOf": others} if others[1:] else others[0]))

    def _container(self, schema: Schema, depth: int) -> str | None:
        match schema.node:
            case {"type": "array", "items": dict(items)} if schema.has_only("type", "items"):
                item = self.of(schema.at(items), depth)
                return f'"[" ({item} ("," {item})*)? "]"'
        fields = schema.fields()
        if fields is None or not all(key.replace("-", "_").isidentifier() for key, _, _ in fields):
            return None
        so_far, may_be_empty = "", True  # the rule for one or more of the fields so far
        # The chat template sorts keys, so that is the order in which the model has seen them.
        for key, field, required in sorted(fields, key=lambda field: field[0].lower()):
            member = f"{self._rules.text(key + ':')} {self.of(field, depth)}"
            appended = [f'{so_far} ("," {member}){"" if required else "?"}'] if so_far else []
            so_far = self._rules.rule(*appended, *[member] * may_be_empty)
            may_be_empty &= not required
        return f'"{{" {so_far}{"?" if so_far and may_be_empty else ""} "}}"'
