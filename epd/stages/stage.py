"""What the worker expects of a stage."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from epd.errors import EpdError

Result = TypeVar("Result")


class Stage(Protocol):
    """Stages are not thread-safe, and never wait. The worker calls them under its lock."""

    @property
    def requests(self) -> Collection[str]: ...

    def advance(self) -> None:
        """Move every request as far as it can go now. Emits `Failed` for those that cannot."""

    def release(self, request_id: str) -> None:
        """Free what the request holds in this stage, if anything."""


@dataclass(frozen=True, slots=True)
class Work(Generic[Result]):
    """A forward pass. `run` is called without the lock, and then one of the others with it."""

    run: Callable[[], Result]
    commit: Callable[[Result], None]
    fail: Callable[[EpdError], None]
