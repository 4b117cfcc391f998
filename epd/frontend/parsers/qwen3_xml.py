"""A tag for each argument, as Qwen3.5 and Qwen3-Coder write it. Only the schema tells the types.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import json

from epd.frontend.parsers.hermes import CLOSER, OPENER
from epd.frontend.parsers.json_calls import copy_json, read_arguments, string_piece
from epd.frontend.parsers.lark import Rules, can_be_taken_apart
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, TextStream
from epd.frontend.parsers.tool_calls import Calls, ToolFormat

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME_ENDS = (">", "<", "\n")
# The last two end a value whose closing tag the model forgot.
_VALUE_ENDS = (
    f"\n{_PARAMETER_END}",
    _PARAMETER_END,
    f"\n{_PARAMETER}",
    f"\n{_FUNCTION_END}\n{CLOSER}",
)
# The chat template prints these types as Python does, so a grammar must allow that spelling.
_WORDS = {"boolean": '"True" | "False"', "null": '"None" | "null"'}


class Qwen3Xml(ToolFormat):
    """A JSON object may stand in place of the parameters, for schemas that tags cannot express."""

    opener = OPENER
    separator = "\n"
    markers = (OPENER, CLOSER)
    signature = (OPENER, _FUNCTION, _PARAMETER)
    name_ends = _NAME_ENDS

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        if not (name := (yield from _read_tag(text, _FUNCTION))):
            return
        yield from text.skip_blanks()
        if (yield from text.peek()) == "{":
            yield from read_arguments(text, calls, name, (_FUNCTION_END, *self.markers))
        else:
            yield from _read_parameters(text, calls, calls.open(name))
        yield from text.skip_blanks_and(_FUNCTION_END)
        yield from text.skip_blanks_and(CLOSER)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        if (body := _parameters_rule(rules, schema)) is None:
            body = rf'{rules.json(schema)} "\n"'
        head, tail = f"\n{_FUNCTION}{name}>\n", f"{_FUNCTION_END}\n"
        return f"{rules.text(head)} {body} {rules.text(tail)} {rules.marker(CLOSER)}"


def _read_tag(text: TextStream, tag: str) -> Parsing[str | None]:
    """The name in `<tag=name>`, if that comes next."""
    if not (yield from text.skip_blanks_and(tag)):
        return None
    name = yield from text.read_until(_NAME_ENDS)
    return name if (yield from text.skip(">")) else None


def _read_parameters(text: TextStream, calls: Calls, schema: Schema) -> Parsing[None]:
    calls.write("{")
    comma = ""
    while (key := (yield from _read_tag(text, _PARAMETER))) is not None:
        calls.write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        comma = ", "
        yield from text.skip("\n")
        if not (yield from _read_value(text, calls, schema.property(key))):
            return
        yield from text.skip_blanks_and(_PARAMETER_END)
    if (yield from text.comes_next(_FUNCTION_END)) or (yield from text.comes_next(CLOSER)):
        calls.write("}")
        calls.complete()


def _read_value(text: TextStream, calls: Calls, schema: Schema) -> Parsing[bool]:
    """Strings stream. Other values wait for their end, which shows what type they have."""
    if schema.types == {"string"}:
        calls.write('"')
        end = yield from text.copy_until(_VALUE_ENDS, lambda s: calls.write(string_piece(s)))
        calls.write('"' if end else "")
        return end is not None
    pieces: list[str] = []
    if "string" not in schema.types and (yield from text.peek()) in ("{", "[", '"'):
        yield from copy_json(text, pieces.append, _VALUE_ENDS)  # its strings may hold tags
    if end := (yield from text.copy_until(_VALUE_ENDS, pieces.append)):
        calls.write(schema.typed("".join(pieces)))
    return end is not None


def _parameters_rule(rules: Rules, schema: Schema) -> str | None:
    if (fields := schema.fields()) is None or not can_be_taken_apart(schema):
        return None
    parameters = []
    for key, field, required in fields:
        value = _value_rule(rules, field)
        if value is None or any(end in key for end in _NAME_ENDS):
            return None
        tag = rules.text(f"{_PARAMETER}{key}>\n")
        parameters.append(f"({tag} {value}){'' if required else '?'}")
    return " ".join(parameters)


def _value_rule(rules: Rules, schema: Schema) -> str | None:
    """With the closing tag. None if the parser could not tell a string from another value."""
    end = rules.text(f"\n{_PARAMETER_END}\n")
    branches = schema.branches()
    if "string" not in schema.types:
        words = (_WORDS.get(str(b.node.get("type"))) for b in branches if b.has_only("type"))
        return f"{rules.rule(rules.json(schema), *filter(None, words))} {end}"
    texts = [
        _WORDS["null"] if branch.types == {"null"} else rules.unquoted(branch, _VALUE_ENDS)
        for branch in branches
    ]
    if None in texts:
        return None
    return rules.terminal(f"{rules.terminal(*filter(None, texts))} {end}")
