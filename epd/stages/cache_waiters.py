"""Which of a stage's requests wait for the encoder cache, so that a stage never scans them all."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from epd.protocol.prompt import PartKey
from epd.stages.encoder_cache import EncoderCache, Entry

Request = TypeVar("Request", bound=Hashable)


class CacheWaiters(Generic[Request]):
    """A request first waits for room in the cache, and then for its entries to become ready."""

    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache
        self._without_room: OrderedDict[Request, Mapping[PartKey, int]] = OrderedDict()
        self._refused: tuple[Request, int] | None = None  # with `cache.releases` at the time
        self._by_entry: dict[Entry, OrderedDict[Request, None]] = {}

    def add(self, request: Request, parts: Mapping[PartKey, int]) -> None:
        self._without_room[request] = parts

    def admit(self) -> Iterator[tuple[Request, dict[PartKey, Entry]]]:
        """Acquire entries for requests in order, or small requests would starve a large one."""
        while self._without_room:
            request, parts = next(iter(self._without_room.items()))
            attempt = request, self._cache.releases
            if attempt == self._refused or (entries := self._cache.acquire(parts)) is None:
                self._refused = attempt
                return
            del self._without_room[request]
            for entry in entries.values():
                if not entry.ready:
                    self._by_entry.setdefault(entry, OrderedDict())[request] = None
            yield request, entries

    def of(self, entry: Entry) -> Iterable[Request]:
        """The requests that hold `entry`, and found it not ready. The oldest comes first."""
        return self._by_entry.get(entry, ())

    def remove(self, request: Request, entries: Iterable[Entry]) -> None:
        self._without_room.pop(request, None)
        for entry in entries:
            if waiters := self._by_entry.get(entry):
                waiters.pop(request, None)
                if not waiters:
                    del self._by_entry[entry]
