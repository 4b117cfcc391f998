"""Each format's parser and grammar, without a server."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd.config import Config
from epd.engine.sampling.grammar import GrammarMatcher
from epd.errors import ConfigError, RequestError
from epd.frontend.parsers.registry import TOOL_FORMATS
from epd.frontend.parsers.schema import Schema
from epd.frontend.parsers.tool_calls import CallPiece, ToolCallParser
from epd.frontend.planner import Planner
from epd.frontend.tool_use import Tool, ToolUse
from tests.support.dialects import DIALECTS, FAMILIES, speaker_of, tool
from tests.support.work import lines_run

pytestmark = pytest.mark.slow

NAMES = ["hermes", "qwen3_xml", "gemma4", "mistral"]
TEXT = {"type": "string"}
SHORT = {"type": "string", "maxLength": 3}


def record(required=None, **fields):
    required = list(fields) if required is None else required
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def parse(tool_format, text, schema=None, cuts=()):
    """The content, each call's name and arguments as text, and how many calls were complete."""
    parser = ToolCallParser(tool_format, {"f": Schema.of(schema or {})}, several=True)
    edges = [0, *sorted(cuts), None]
    pieces = [p for a, b in pairwise(edges) for p in parser.read(text[a:b], last=b is None)]
    own = [piece for piece in pieces if isinstance(piece, CallPiece)]
    calls = [
        (first.name, "".join(p.arguments for p in own if p.index == first.index))
        for first in own
        if first.name is not None
    ]
    return "".join(p for p in pieces if isinstance(p, str)), calls, parser.calls.completed


def schema_for(value):
    if isinstance(value, dict):
        return record(**{key: schema_for(each) for key, each in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": list(map(schema_for, value))}}
    names = {str: "string", bool: "boolean", int: "integer", float: "number"}
    return {"type": names.get(type(value), "null")}


STRINGS = st.lists(st.sampled_from([*'a1 \n"\\{}[],:<>é', "true", "None"])).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS
KEYS = st.sampled_from(["a", "b", "Cc", "d_1"])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=5)


@pytest.mark.parametrize("name", DIALECTS)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_a_parser_reads_back_what_the_chat_template_writes(models, name, arguments):
    speaker = speaker_of(models, name)
    text = "One moment.\n\n" + speaker.calls(("f", arguments), ("g", {}))
    tool_format = speaker.planner.parsers.tool_format
    content, calls, complete = parse(tool_format, text, schema_for(arguments), range(len(text)))
    assert (content, [name for name, _ in calls], complete) == ("One moment.", ["f", "g"], 2)
    read = [json.dumps(json.loads(each), sort_keys=True) for _, each in calls]
    assert read == [json.dumps(arguments, sort_keys=True), "{}"]


@pytest.mark.parametrize("name", DIALECTS)
def test_damaged_calls_parse_alike_however_they_are_cut(models, name):
    speaker, generator = speaker_of(models, name), random.Random(0)
    arguments = {"a": 'x"\\\n', "b": [1, {"c": None}], "d": 2}
    intact = "a \n" + speaker.calls(("f", arguments), ("g", {})) + " z "
    tool_format, schema = speaker.planner.parsers.tool_format, schema_for(arguments)
    for _ in range(150):
        ends = [generator.randrange(len(intact)) for _ in range(2)]
        text = intact[: ends[0]] + intact[ends[1] :] * generator.randrange(2)
        whole = parse(tool_format, text, schema)
        for cuts in (range(len(text) + 1), generator.choices(range(len(text) + 1), k=5)):
            assert parse(tool_format, text, schema, cuts) == whole
        assert whole[1] or whole[0] == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", 'Write <tool_call>{"name": 1}</tool_call> or <tool_call>[]. '),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen3_xml", "Write <tool_call> and then <function=\nor so</tool_call>\n"),
        ("qwen3_xml", "<tool_call>\n<function=f"),
        ("gemma4", "<|tool_call>call: me later<tool_call|> <|tool_call>"),
        ("mistral", "[TOOL_CALLS] is a token.\n[TOOL_CALLS]f[ARGS]none [TOOL_CALLS][1]"),
    ],
)
def test_what_is_no_call_is_content_and_hides_no_later_call(models, name, text):
    [tool_format, *_] = TOOL_FORMATS[name]
    assert parse(tool_format, text) == (text, [], 0)
    call = speaker_of(models, FAMILIES[NAMES.index(name)]).calls(("f", {}))
    assert parse(tool_format, text + call) == (text.rstrip(), [("f", "{}")], 1)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "007", "007"),
        (TEXT, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"anyOf": [{"$ref": "#/$defs/id"}, {"type": "null"}]}, "5", "5"),
        ({"$ref": "#/properties/a"}, "5", 5),
        ({"type": 3, "anyOf": "?", "enum": 1, "$ref": []}, "5", 5),
        (True, "5", 5),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, written, value):
    schema = {"properties": {"a": schema}, "$defs": {"id": TEXT}}
    for name, text in [
        ("qwen3_xml", f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function>"),
        ("gemma4", f"<|tool_call>call:f{{a:{written}}}"),
    ]:
        assert parse(TOOL_FORMATS[name][0], text, schema)[1] == [("f", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1, \\"b\\": \\"x\\"}"}}'),
        (
            "qwen3_xml",
            "<tool_call>\n<function=f>\n<parameter=a>\n1\n<parameter=b>\nx\n</function>\n</tool_call>",
        ),
        ("gemma4", '<|tool_call>call:f{<|"|>a<|"|>: <|"|>1<|"|>, "b": x,}'),
        ("mistral", '[TOOL_CALLS] f {"a": 1, "b": "x"}'),
    ],
)
def test_the_slips_that_models_make_are_forgiven(name, text):
    schema = record(a={"type": "integer"}, b=TEXT)
    assert parse(TOOL_FORMATS[name][0], text, schema) == ("", [("f", '{"a": 1, "b": "x"}')], 1)


def test_nesting_without_end_is_an_incomplete_call():
    _, [(name, _)], complete = parse(
        TOOL_FORMATS["gemma4"][0], "<|tool_call>call:f{a:" + "[" * 5000
    )
    assert (name, complete) == ("f", 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_piece_costs_the_same_at_ten_times_the_length(models, name):
    speaker = speaker_of(models, name)
    tool_format = speaker.planner.parsers.tool_format

    def cost(n):
        arguments = {"a": "x\n" * n, "b": [1] * n}
        no_call = tool_format.opener + " " * n + "x" * n + "\n"
        text = "x" + " " * n + no_call + speaker.calls(("f", arguments))
        parser, longest = ToolCallParser(tool_format, {"f": Schema.of(record(a=TEXT))}, True), 0

        def read():
            nonlocal longest
            for character in text:
                parser.read(character, last=False)
                longest = max(longest, len(parser._text._text))

        lines = lines_run(read)
        assert parser.calls.completed == 1
        return lines / len(text), longest

    (lines, scanned), (more_lines, more_scanned) = cost(100), cost(1000)
    assert more_lines < 1.2 * lines
    assert more_scanned == scanned


PLACE = record(city={"type": "string", "enum": ["Oslo", 'a"}', ""]}, zip={"type": "boolean"})
STRICT = {
    "plain": record(["b"], a={"enum": ["1", " x\n"]}, b={"enum": [1, 2]}, c={"type": "boolean"}),
    "optional": record([], a={"anyOf": [{"const": "x"}, {"type": "null"}]}, B={"const": "1"}),
    "nested": record(to={"$ref": "#/$defs/p"}, n={"type": "array", "items": PLACE, "maxItems": 2})
    | {"$defs": {"p": PLACE}},
    "length": record(a=SHORT, b={"type": "string", "minLength": 2, "maxLength": 5000}),
    "pattern": record(a={"type": "string", "pattern": "^[0-9]{2}$"}),
    "mixed": record(
        a={"enum": ["1", 2, None]}, b={"type": ["string", "null"], "enum": ["x", None]}
    ),
    "recursive": record([], next={"$ref": "#/$defs/n"})
    | {"$defs": {"n": record([], next={"$ref": "#/$defs/n"})}},
    "own_root": record(["a"], a=SHORT, b={"$ref": "#/properties/a"}),
    "odd_keys": record(**{"a:b>": SHORT, " c": {"const": "</parameter>"}}),
    "words": record(a={"type": ["boolean", "null"]}, b={"type": "boolean", "const": True}),
    "empty": record(),
}


def use_of(planner, schema, choice):
    tools = [Tool.model_validate(tool("f", schema, strict=True))]
    return ToolUse(tools, choice, False, planner.parsers.tool_format)


def allowed_ids(matcher, ids):
    bits = int.from_bytes(matcher.allowed(ids), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def accepts(speaker, grammar, text):
    matcher = GrammarMatcher(speaker.planner.vocabulary, grammar)
    ids = speaker.tokenizer.encode(text + "<|im_end|>")
    return all(token in allowed_ids(matcher, ids[:n]) for n, token in enumerate(ids))


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_lets_a_model_write_parses_to_valid_arguments(models, name, markers):
    planner, generator = speaker_of(models, name).planner, random.Random(0)
    if markers == "text":
        config = Config(tool_call_parser=NAMES[FAMILIES.index(name)])
        planner = Planner(models("smolvlm").family, config)
    for schema in STRICT.values():
        use = use_of(planner, schema, "required")
        grammar = use.grammar(planner.vocabulary)
        for _ in range(4):
            matcher, ids = GrammarMatcher(planner.vocabulary, grammar), []
            while (token := generator.choice(allowed_ids(matcher, ids))) not in planner._eos_ids:
                ids.append(token)
            text = planner.tokenizer.decode(ids, skip_special_tokens=False)
            content, [(called, arguments)], complete = parse(use.format, text, schema)
            assert (content, called, complete) == ("", "f", 1)
            jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_strict_tool_is_called_in_the_models_own_syntax(models, name):
    speaker = speaker_of(models, name)
    schema = record(["to"], n={"type": "integer"}, note=TEXT, to={"type": "array", "items": PLACE})
    grammar = use_of(speaker.planner, schema, "auto").grammar(speaker.planner.vocabulary)
    good = {"note": 'a\n"b" <c>', "to": [{"city": "Oslo", "zip": True}] * 2}
    assert accepts(speaker, grammar, "No call.")
    assert accepts(speaker, grammar, "Sure.\n" + speaker.calls(("f", good)))
    assert not accepts(speaker, grammar, speaker.calls(("g", good)))
    assert not accepts(speaker, grammar, speaker.calls(("f", good), ("f", good)))
    for bad in ({"note": "x"}, {"n": "x", "to": []}, {"to": [{"city": "Rome", "zip": True}]}):
        assert not accepts(speaker, grammar, speaker.calls(("f", bad)))


def test_a_strict_tool_takes_the_python_words_that_qwen3_5s_template_writes(models):
    speaker = speaker_of(models, "qwen3_5")
    nullable = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    schema = record([], a={"type": "boolean"}, b=nullable, c={"type": ["string", "null"]})
    grammar = use_of(speaker.planner, schema, "auto").grammar(speaker.planner.vocabulary)
    assert accepts(speaker, grammar, speaker.calls(("f", {"a": True, "b": None, "c": None})))
    assert not accepts(speaker, grammar, speaker.calls(("f", {"a": None})))
    assert not accepts(speaker, grammar, speaker.calls(("f", {"b": False})))


def test_a_strict_string_cannot_hold_what_would_end_it(models):
    speaker = speaker_of(models, "qwen3_5")
    grammar = use_of(speaker.planner, record(a=TEXT), "auto").grammar(speaker.planner.vocabulary)
    assert accepts(speaker, grammar, speaker.calls(("f", {"a": "</p>\n<param"})))
    for text in ("x</parameter>y", "x\n<parameter=b>\ny"):
        assert not accepts(speaker, grammar, speaker.calls(("f", {"a": text})))


def test_a_schema_that_refers_to_itself_often_is_not_unrolled(models):
    planner = speaker_of(models, "gemma4").planner

    def cost(count):
        node = record([], **{f"k{n}": {"$ref": "#/$defs/n"} for n in range(count)})
        use = use_of(planner, record(a={"$ref": "#/$defs/n"}) | {"$defs": {"n": node}}, "required")
        return lines_run(lambda: use.grammar(planner.vocabulary))

    assert cost(12) < 3**2 * cost(4)


def test_a_marker_that_is_spelled_out_does_not_evade_a_strict_tool(models):
    speaker = speaker_of(models, "qwen3")
    grammar = use_of(speaker.planner, record(), "auto").grammar(speaker.planner.vocabulary)
    spelled = [speaker.tokenizer.encode(character)[0] for character in "<tool_call>"]
    matcher = GrammarMatcher(speaker.planner.vocabulary, grammar)
    assert spelled[-1] not in allowed_ids(matcher, spelled[:-1])


def test_a_name_that_the_format_cannot_hold_is_refused():
    with pytest.raises(RequestError, match="cannot call 'a>b'"):
        ToolUse([Tool.model_validate(tool("a>b", {}))], "auto", True, TOOL_FORMATS["qwen3_xml"][0])


def test_markers_that_are_not_tokens_get_a_warning(models, caplog):
    config = Config(chat_template="{{ messages[0].content }}<think>")
    assert Planner(models("smolvlm").family, config).parsers.thought is None
    assert "reasoning stays in the content" in caplog.text


def test_a_parser_can_be_named_or_switched_off(models):
    def chosen(**settings):
        return Planner(speaker_of(models, "qwen3_5").planner.family, Config(**settings)).parsers

    assert chosen(tool_call_parser="hermes").tool_format is TOOL_FORMATS["hermes"][0]
    assert chosen(reasoning_parser="deepseek_r1").thought == chosen().thought is not None
    off = chosen(tool_call_parser="none", reasoning_parser="none")
    assert (off.tool_format, off.thought) == (None, None)
    with pytest.raises(ConfigError, match=r"'pythonic' is unknown. Use one of hermes, qwen3_xml"):
        chosen(tool_call_parser="pythonic")
    with pytest.raises(ConfigError, match=r"'qwen' is unknown. Use one of qwen3, deepseek_r1"):
        chosen(reasoning_parser="qwen")
    with pytest.raises(ConfigError, match=r"needs the tokens \[THINK\] and \[/THINK\]"):
        chosen(reasoning_parser="mistral")
