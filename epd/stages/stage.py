"""What the worker expects of a stage."""

from collections.abc import Collection
from typing import Protocol


class Stage(Protocol):
    """Stages are not thread-safe, and never wait. The worker calls them under its lock."""

    @property
    def requests(self) -> Collection[str]: ...

    def advance(self) -> None:
        """Move every request as far as it can go now. Emits `Failed` for those that cannot."""

    def release(self, request_id: str) -> None:
        """Free what the request holds in this stage, if anything."""
