"""Attribute pulled bytes to pairs of workers, for the dashboard."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from epd.protocol.messages import Encoded, Prefilled, SpanEvent

GATEWAY = "gateway"


class Link(NamedTuple):
    source: str
    target: str
    transport: str


class Producers:
    """The workers that produced an attempt's tensors. Only a NIXL handle names its producer."""

    def __init__(self) -> None:
        self._embeddings: Counter[str] = Counter()  # bytes not yet pulled, by encoder
        self._prefiller: str | None = None

    def note(self, worker: str, event: Encoded | Prefilled) -> None:
        if isinstance(event, Prefilled):
            self._prefiller = worker
        else:
            self._embeddings[worker] += sum(handle.nbytes for handle in event.parts.values())

    def crossings(self, worker: str, pull: SpanEvent) -> Iterator[tuple[Link, int]]:
        """The pull's bytes by link. Embeddings are credited to the encoders that reported first."""
        transport, rest = pull.transport or "", pull.nbytes or 0
        if pull.name == "pull_embeddings":
            for encoder, offered in self._embeddings.items():
                if taken := min(offered, rest):
                    self._embeddings[encoder] -= taken
                    rest -= taken
                    yield Link(encoder, worker, transport), taken
        elif rest and (source := GATEWAY if pull.name == "pull_pixels" else self._prefiller):
            yield Link(source, worker, transport), rest
