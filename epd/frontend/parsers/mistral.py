"""Mistral's calls, in the three forms that its tokenizer versions have.

[TOOL_CALLS]f[ARGS]{"a": 1}
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
"""

import secrets

from epd.frontend.parsers.json_calls import call_object_rule, read_arguments, read_call_list
from epd.frontend.parsers.lark import Rules
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, TextStream
from epd.frontend.parsers.tool_calls import Calls, ToolFormat

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # chat templates refuse any other


class Mistral(ToolFormat):
    """Reads all three forms. A grammar asks for the first, and subclasses for the others."""

    opener = _OPENER
    markers = (_OPENER, _ID, _ARGUMENTS)
    signature: tuple[str, ...] = (_OPENER, _ARGUMENTS)
    name_ends = ("[", "{", "\n")

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        name = (yield from text.read_until(self.name_ends)).strip()
        if not name:
            another_opener = yield from text.comes_next(_OPENER)
            if not another_opener and (yield from text.skip("[")):
                yield from read_call_list(text, calls, self.markers)
            return
        if (yield from text.skip(_ID)):
            yield from text.read_until(self.name_ends)
        yield from text.skip(_ARGUMENTS)
        yield from text.skip_blanks()
        if (yield from text.peek()) == "{":
            yield from read_arguments(text, calls, name, self.markers)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{self._head_rule(rules, name)} {rules.marker(_ARGUMENTS)} {rules.json(schema)}"

    def call_id(self) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]

    def _head_rule(self, rules: Rules, name: str) -> str:
        return rules.text(name)


class MistralWithIds(Mistral):
    signature = (_OPENER, _ID, _ARGUMENTS)

    def _head_rule(self, rules: Rules, name: str) -> str:
        return f"{rules.text(name)} {rules.marker(_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/"


class MistralList(Mistral):
    signature = (_OPENER,)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return call_object_rule(rules, name, schema)

    def calls_rule(self, rules: Rules, call: str, most: int) -> str:
        return '"[" ' + rules.listed(call, '", "', most) + ' "]"'
