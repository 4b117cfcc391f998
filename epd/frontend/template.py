"""Render a conversation through a chat template, in the form that the template can show."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from epd.errors import ConfigError, ModelError, RequestError
from epd.frontend.query import Chat, Message, ToolCall
from epd.media.items import Source
from epd.models.family import Family

TOOL_CALL_START, TOOL_CALL_END = "<tool_call>", "</tool_call>"

_PROBE = "Xq7probe"
_RESERVED = ("messages", "tools", "add_generation_prompt")

Json = Any


class Template:
    """Templates differ in what they take, and many print nothing for the rest. So each is tried
    once with every kind of message, and what it does not show is put into one that it does.
    """

    def __init__(self, family: Family, override: str | None) -> None:
        source = _read(override) if override else family.checkpoint.chat_template()
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            owner = "--chat-template" if override else family.checkpoint.name
            raise ModelError(f"{owner}: the chat template is invalid ({error}).") from error
        self._variables = family.checkpoint.special_tokens()
        self._video_part = family.video_part

        user, answer = Message("user", ("a",)), Message("assistant", ("b",))
        call = Message("assistant", (), tool_calls=(ToolCall("123456789", "f", "{}"),))
        self._plain_roles: set[str] = set()  # whose content must be a string
        self._learn("user", [], [])
        self._learn("assistant", [user], [user])
        self._shows_system = self._learn("system", [], [user])
        self._shows_late_system = self._shows([user, answer, Message("system", (_PROBE,)), user])
        tool = {
            "type": "function",
            "function": {"name": _PROBE, "description": "", "parameters": {}},
        }
        self._shows_tools = self._shows([user], [tool]) and self._learn("tool", [user, call], [])
        # Whether the model calls tools of its own accord, in the form that epd can read.
        self.has_tool_format = self._shows_tools and TOOL_CALL_START in source

    def render(self, chat: Chat, escape: Callable[[Json], Json]) -> str:
        """`escape` is applied to all that the client wrote."""
        if reserved := chat.template_variables.keys() & {*_RESERVED, *self._variables}:
            raise RequestError(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        messages, end = self._fitted(chat), secrets.token_hex(8)
        if chat.continue_final_message:
            messages[-1] = replace(messages[-1], content=(*messages[-1].content, end))
        try:
            text = self._render(messages, chat, escape)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            cause = str(error).encode(errors="replace").decode()
            raise RequestError(f"The chat template failed: {cause:.300}", "messages") from error
        return text.partition(end)[0]

    def _render(
        self, messages: Sequence[Message], chat: Chat, escape: Callable[[Json], Json]
    ) -> str:
        return self._template.render(
            escape(dict(chat.template_variables)),
            messages=[self._as_json(message, escape) for message in messages],
            tools=(escape(list(chat.tools)) or None) if self._shows_tools else None,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            **self._variables,
        )

    def _fitted(self, chat: Chat) -> list[Message]:
        messages = list(chat.messages)
        if not self._shows_tools:
            messages = _with_tools_as_text(messages, chat.tools)
        lead = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        if lead > 1 and not self._shows_late_system:
            messages[:lead] = [_joined("system", messages[:lead])]
        fitted: list[Message] = []
        moved = False  # whether the last of them was no user message at first
        for index, message in enumerate(messages):
            shown = self._shows_late_system if index else self._shows_system
            moves = message.role == "system" and not shown
            moves |= message.role == "tool" and not self._shows_tools
            message = replace(message, role="user") if moves else message
            if (moves or moved) and fitted and message.role == fitted[-1].role == "user":
                message = _joined("user", [fitted.pop(), message])  # some insist on taking turns
            fitted.append(message)
            moved = moves
        return fitted

    def _as_json(self, message: Message, escape: Callable[[Json], Json]) -> Json:
        parts = list(message.content) or [""]
        if message.role != "user":  # some templates show only the first part of these
            parts = _merged_text(parts)
        content: Json = [self._part(part, escape) for part in parts]
        plain = message.role in self._plain_roles or (message.tool_calls and parts == [""])
        if plain and all(isinstance(part, str) for part in parts):
            content = "".join(part["text"] for part in content)
        extras = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "tool_calls": [
                {"id": call.id, "type": "function", "function": _function(call)}
                for call in message.tool_calls
            ],
        }
        given = {key: value for key, value in extras.items() if value}
        return {"role": message.role, "content": content, **escape(given)}

    def _part(self, part: str | Source, escape: Callable[[Json], Json]) -> Mapping[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": escape(part)}
        return self._video_part if part.modality == "video" else {"type": "image"}

    def _learn(self, role: str, before: list[Message], after: list[Message]) -> bool:
        """Whether the role is shown at all. If only as a string, that is remembered."""
        messages = [*before, Message(role, (_PROBE,), tool_call_id="123456789"), *after]
        if not self._shows(messages):
            self._plain_roles.add(role)
        return self._shows(messages)

    def _shows(self, messages: list[Message], tools: Sequence[Json] = ()) -> bool:
        conversation = [self._as_json(message, lambda value: value) for message in messages]
        try:
            text = self._template.render(
                messages=conversation, tools=tools or None, **self._variables
            )
        except Exception:
            return False
        return _PROBE in text and f"'text': '{_PROBE}" not in text


def _with_tools_as_text(messages: list[Message], tools: Sequence[Json]) -> list[Message]:
    names = {call.id: call.name for message in messages for call in message.tool_calls}

    def as_text(message: Message) -> Message:
        if message.role == "tool":
            name = message.name or names.get(message.tool_call_id or "", "the tool")
            return Message("tool", (f"Result of {name}:\n", *message.content))
        if not message.tool_calls:
            return message
        calls = json.dumps([_function(call) for call in message.tool_calls], ensure_ascii=False)
        said = Message(message.role, message.content, message.name)
        return _joined(message.role, [said, Message(message.role, (calls,))])

    messages = list(map(as_text, messages))
    if tools:
        lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        listing = Message("system", ("\n".join(["You can call these tools:", *lines]),))
        own = [messages.pop(0)] if messages[0].role == "system" else []
        messages.insert(0, _joined("system", [*own, listing]))
    return messages


def _function(call: ToolCall) -> Json:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # a model's own, cut short
        arguments = call.arguments
    return {"name": call.name, "arguments": arguments}


def _joined(role: str, messages: Sequence[Message]) -> Message:
    parts = [part for m in messages if any(m.content) for part in ("\n\n", *m.content)]
    return Message(role, tuple(_merged_text(parts[1:])))


def _merged_text(parts: list[str | Source]) -> list[str | Source]:
    merged: list[str | Source] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        merged += ["".join(map(str, run))] if is_text else run
    return merged


def _read(override: str) -> str:
    """A template's text, or the name of its file."""
    if "{%" in override or "{{" in override:
        return override
    try:
        return Path(override).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template: {override} cannot be read ({error}).") from None


def _environment() -> ImmutableSandboxedEnvironment:
    """With the options and functions that templates expect of transformers."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
