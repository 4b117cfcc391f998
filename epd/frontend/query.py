"""What can be asked of the router."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from epd.media.items import Source
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.media import MediaOptions
from epd.protocol.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user, assistant or tool
    content: tuple[str | Source, ...]
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list[Source]:
        return [part for m in self.messages for part in m.content if isinstance(part, Source)]


@dataclass(frozen=True, slots=True)
class Text:
    """A prompt that its writer has laid out: with special tokens, and a slot for each source."""

    text: str
    sources: Sequence[Source] = ()
    add_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class Tokens:
    """With every placeholder in place. Sources stand in for items that `ec_items` lacks."""

    ids: Sequence[int]
    sources: Sequence[Source] = ()


@dataclass(frozen=True, slots=True)
class Query:
    prompt: Chat | Text | Tokens
    sampling: SamplingParams = field(default_factory=SamplingParams)
    media_options: MediaOptions = field(default_factory=MediaOptions)
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    grammar: str | None = None  # checked already, in place of `sampling.structured_outputs`
    params: DisaggregatedParams | None = None  # from a program that drives the stages itself
