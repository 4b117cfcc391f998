"""What a request's `tools` and `tool_choice` demand of its answer."""

from typing import Any

from epd.engine.sampling.grammar import Vocabulary
from epd.errors import RequestError
from epd.frontend.grammars import calls_grammar, grammar_of
from epd.frontend.tool_calls import CallsReader, NamedCallReader, Reader
from epd.server.schemas import ChatRequest, Function, NamedTool


class ToolUse:
    def __init__(self, body: ChatRequest, has_tool_format: bool) -> None:
        self._functions = functions = {t.function.name: t.function for t in body.tools or ()}
        self._several = body.parallel_tool_calls is not False
        choice = body.tool_choice or "auto"
        self._choice = choice = "none" if choice == "auto" and not functions else choice
        if len(functions) < len(body.tools or ()):
            raise RequestError("tools names a function twice.", "tools")
        if choice != "none" and (form := body.form()):
            raise RequestError(f'{form[0]} needs a tool_choice of "none", or no tools.', form[0])
        if choice == "required" and not functions:
            raise RequestError('A tool_choice of "required" needs tools.', "tool_choice")
        if isinstance(choice, NamedTool) and (name := choice.function.name) not in functions:
            raise RequestError(f"tool_choice names {name!r:.80}, which tools lacks.", "tool_choice")
        if choice == "auto" and not has_tool_format:
            raise RequestError(
                'A tool_choice of "auto" needs a chat template with a tool format, and this one '
                'has none. Use "required", or name a function.',
                "tool_choice",
            )

    @property
    def constrains(self) -> bool:
        if self._choice == "auto":
            return any(function.strict for function in self._functions.values())
        return self._choice != "none"

    def grammar(self, vocabulary: Vocabulary) -> str:
        schemas = {name: _schema(function) for name, function in self._functions.items()}
        if isinstance(self._choice, NamedTool):
            return grammar_of({"json": schemas[self._choice.function.name]}, vocabulary, "tools")
        calls = calls_grammar(
            schemas, self._several, vocabulary if self._choice == "auto" else None
        )
        return grammar_of({"grammar": calls}, vocabulary, "tools")

    def reader(self) -> Reader:
        if isinstance(self._choice, NamedTool):
            return NamedCallReader(self._choice.function.name)
        if self._choice == "none":
            return Reader()
        return CallsReader(marked=self._choice == "auto", several=self._several)


def _schema(function: Function) -> dict[str, Any]:
    """Arguments are an object, and where they are listed, no others are made up."""
    parameters = function.parameters or {"properties": {}}
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return {**closed, **parameters, "type": "object"}
