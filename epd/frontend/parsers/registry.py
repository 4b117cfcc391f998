"""Choose a checkpoint's parsers: by the name that the user gave, or else from its chat template."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from tokenizers import Tokenizer

from epd.config import Config
from epd.errors import ConfigError
from epd.frontend.parsers.gemma4 import Gemma4
from epd.frontend.parsers.hermes import Hermes
from epd.frontend.parsers.mistral import Mistral, MistralList, MistralWithIds
from epd.frontend.parsers.qwen3_xml import Qwen3Xml
from epd.frontend.parsers.reasoning import ReasoningFormat, Thought
from epd.frontend.parsers.tool_calls import ToolFormat

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THINK_TAGS = ReasoningFormat("<think>", "</think>")

# The names are vLLM's. A name has several formats where the chat template decides among them.
REASONING_FORMATS: dict[str, Sequence[ReasoningFormat]] = {
    "qwen3": [_THINK_TAGS],
    "deepseek_r1": [_THINK_TAGS],
    "gemma4": [ReasoningFormat("<|channel>", "<channel|>", label="thought\n")],
    "mistral": [ReasoningFormat("[THINK]", "[/THINK]")],
    "none": [],
}
TOOL_FORMATS: dict[str, Sequence[ToolFormat]] = {
    "hermes": [Hermes()],
    "qwen3_xml": [Qwen3Xml()],
    "qwen3_coder": [Qwen3Xml()],
    "gemma4": [Gemma4()],
    "mistral": [Mistral(), MistralWithIds(), MistralList()],
    "none": [],
}


@dataclass(frozen=True, slots=True)
class Parsers:
    thought: Thought | None = None
    tool_format: ToolFormat | None = None
    # What the chat template looks for in earlier answers, also if reasoning is not parsed.
    thought_markers: tuple[str, ...] = ()

    @classmethod
    def choose(cls, config: Config, template: str, shows_tools: bool, tokenizer: Tokenizer) -> Self:
        reasoning = _candidates(REASONING_FORMATS, config.reasoning_parser, "--reasoning-parser")
        if not config.reasoning_parser:
            reasoning = [each for each in reasoning if each.is_in(template)]
        thought = next(filter(None, (_thought(each, tokenizer) for each in reasoning)), None)
        if reasoning and not thought:
            lack = f"the tokens {reasoning[0].start} and {reasoning[0].end}, which the model lacks"
            if config.reasoning_parser:
                raise ConfigError(f"--reasoning-parser {config.reasoning_parser} needs {lack}.")
            logger.warning("Warning: reasoning stays in the content. Parsing it needs %s.", lack)
        known = _candidates(REASONING_FORMATS, None, "")
        used = [each for each in known if each.is_in(template) or each in reasoning]
        markers = tuple(dict.fromkeys(m for each in used for m in (each.start, each.end)))
        return cls(thought, _tool_format(config.tool_call_parser, template, shows_tools), markers)


def _tool_format(name: str | None, template: str, shows_tools: bool) -> ToolFormat | None:
    """The format with the longest signature that fits, since one may extend another's."""
    formats = _candidates(TOOL_FORMATS, name, "--tool-call-parser")
    fitting = [f for f in formats if shows_tools and all(s in template for s in f.signature)]
    fallback = formats[0] if name and formats else None
    return max(fitting, key=lambda each: len(each.signature), default=fallback)


def _candidates(formats: Mapping[str, Sequence[T]], name: str | None, flag: str) -> list[T]:
    if name and name not in formats:
        raise ConfigError(f"{flag}: {name!r:.60} is unknown. Use one of {', '.join(formats)}.")
    return [each for key in formats if key == name or not name for each in formats[key]]


def _thought(reasoning: ReasoningFormat, tokenizer: Tokenizer) -> Thought | None:
    start, end = map(tokenizer.token_to_id, (reasoning.start, reasoning.end))
    return None if start is None or end is None else Thought(reasoning, start, end)
