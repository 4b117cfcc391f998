"""What the engine reports. The stages act on the first two, and the rest go to the gateway."""

from dataclasses import dataclass

from epd.protocol.messages import Failed, SpanEvent, Token


@dataclass(frozen=True, slots=True)
class Admitted:
    """The request has its blocks."""

    request_id: str
    cached_tokens: int  # how much of its prompt the prefix cache had


@dataclass(frozen=True, slots=True)
class FirstTokens:
    """The prompt is computed. Answer with `start_decoding`, or with `export_state` and `abort`."""

    request_id: str
    tokens: tuple[Token, ...]  # one a choice
    cached_tokens: int


Output = Admitted | FirstTokens | Token | Failed | SpanEvent
