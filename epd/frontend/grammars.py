"""Turn what a client asks of an answer's form into a grammar, or say why that cannot be done."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from epd.engine.sampling.grammar import GrammarMatcher, Vocabulary
from epd.errors import RequestError
from epd.frontend.template import TOOL_CALL_END, TOOL_CALL_START

MAX_TOOL_CALLS = 16  # in a forced answer

_GBNF_ROOT = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_INTEGER_RANGE = {"minimum": -(10**15), "maximum": 10**15}
# One layout: given the freedom, small models write white space until their tokens run out.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


def grammar_of(
    structured: Mapping[str, Any], vocabulary: Vocabulary, param: str = "structured_outputs"
) -> str:
    """`structured` is vLLM's `structured_outputs`. Its first step is taken here, as a trial."""
    given = {key: value for key, value in structured.items() if value not in (None, False)}
    given.pop("disable_any_whitespace", None)  # it is so anyway
    try:
        GrammarMatcher(vocabulary, grammar := _compile(given)).allowed([])
    except Exception as error:  # its GBNF reader raises the bare kind
        raise RequestError(f"{param}: {str(error).rstrip('.'):.400}.", param) from None
    return grammar


def calls_grammar(
    functions: Mapping[str, Mapping[str, Any]], several: bool, marked_in: Vocabulary | None = None
) -> str:
    """Calls to functions, which are given by name with their arguments' schemas.

    They are a JSON list, or with a vocabulary they may follow free text, between its markers. Each
    schema stays a document of its own, so that its references still hold.
    """
    more = f"{{0,{MAX_TOOL_CALLS - 1}}}"
    if marked_in is None:
        rules = ['start: "[" call' + f' (", " call){more}' * several + ' "]"']
    else:
        opens, closes = (_marker(marked_in, text) for text in (TOOL_CALL_START, TOOL_CALL_END))
        rules = [
            "start: TEXT | lead body" + f' ("\\n" {opens} body){more}' * several,
            f"lead: TEXT {opens}" if opens.startswith("<") else f"lead[lazy]: TEXT {opens}",
            f'body: "\\n" call "\\n" {closes}',
            r"TEXT: /(.|\n)*/",
        ]
    rules.append("call: " + " | ".join(f"call_{n}" for n in range(len(functions))))
    for n, (name, schema) in enumerate(functions.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules.append(f'call_{n}: {head} arguments_{n} "}}"')
        arguments = json.dumps(_bounded(schema) | {"x-guidance": _LAYOUT})
        rules.append(f"arguments_{n}: %json {arguments}")
    return "\n".join(rules)


def _marker(vocabulary: Vocabulary, text: str) -> str:
    """In Lark: by its id if llguidance takes it for a special token, and otherwise as text."""
    first, *rest = vocabulary.tokenizer.tokenize_str(text, parse_special=True)
    special = not rest and vocabulary.tokenizer.is_special_token(first)
    return f"<[{first}]>" if special else json.dumps(text)


def _bounded(schema: Any) -> Any:
    """Give integers a range if they have none: small models otherwise write digits without end."""
    if isinstance(schema, list):
        return list(map(_bounded, schema))
    if not isinstance(schema, Mapping):
        return schema
    bounded = {key: v if key in ("const", "enum") else _bounded(v) for key, v in schema.items()}
    return _INTEGER_RANGE | bounded if schema.get("type") == "integer" else bounded


def _compile(given: dict[str, Any]) -> str:
    match list(given.items()):
        case [("json", str(text))]:
            return _compile({"json": json.loads(text)})
        case [("json", dict(schema))]:
            return LLMatcher.grammar_from_json_schema(_bounded(schema), overrides=_LAYOUT)
        case [("json_object", True)]:
            return _compile({"json": {"type": "object"}})
        case [("regex", str(regex))]:
            return LLMatcher.grammar_from_regex(regex)
        case [("choice", [str(), *_] as choices)] if all(isinstance(c, str) for c in choices):
            options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            return LLMatcher.grammar_from_lark(f"start: {options}")
        case [("grammar", str(text))]:
            return grammar_from("gbnf" if _GBNF_ROOT.search(text) else "lark", text)
    raise ValueError(
        "give exactly one of json (a schema), json_object (true), regex, choice (a list of "
        f"strings) and grammar (Lark or GBNF), in place of {', '.join(given) or 'nothing'}"
    )
