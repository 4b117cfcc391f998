"""JSON between tags, as Qwen2.5, Qwen3 and Qwen3-VL write it.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from epd.frontend.parsers.json_calls import call_object_rule, read_call_object
from epd.frontend.parsers.lark import Rules
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.stream import Parsing, TextStream
from epd.frontend.parsers.tool_calls import Calls, ToolFormat

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    opener = OPENER
    separator = "\n"
    markers = (OPENER, CLOSER)
    signature = (OPENER,)

    def read(self, text: TextStream, calls: Calls) -> Parsing[None]:
        yield from read_call_object(text, calls, self.markers)
        while (yield from text.skip_blanks_and("}")):  # models miscount their braces
            pass
        yield from text.skip(CLOSER)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return rf'"\n" {call_object_rule(rules, name, schema)} "\n" {rules.marker(CLOSER)}'
