"""The order in which an encoder runs parts: fair queueing, by their requests' finish times."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from epd.protocol.lora import Adapter, digest_of
from epd.protocol.prompt import Box, PartKey
from epd.stages.encoder_cache import Entry
from epd.stages.pixel_inbox import Delivery
from epd.transfer.region import Bytes

Item = TypeVar("Item", bound=Hashable)
Priority = tuple[int, int]  # a virtual finish time, then a unique number; the lowest goes first


class PriorityQueue(Generic[Item]):
    """Unlike a heap, it can be read in order, and any item can be removed."""

    def __init__(self) -> None:
        self.priorities: dict[Item, Priority] = {}
        self._sorted: list[tuple[Priority, Item]] = []

    def __iter__(self) -> Iterator[Item]:
        return (item for _, item in self._sorted)

    def first(self) -> Item | None:
        return self._sorted[0][1] if self._sorted else None

    def add(self, item: Item, priority: Priority) -> None:
        if item not in self.priorities:
            self.priorities[item] = priority
            insort(self._sorted, (priority, item))

    def discard(self, item: Item) -> None:
        if priority := self.priorities.pop(item, None):
            del self._sorted[bisect_left(self._sorted, (priority,))]


@dataclass(frozen=True, slots=True)
class QueuedPart:
    """A part whose pixels have arrived. It holds their `delivery`."""

    pixels: Bytes
    keep: Box | None
    delivery: Delivery
    priority: Priority
    lora: Adapter | None


class EncodeQueue:
    """A part is here from when its pixels are asked for until it goes into a batch."""

    def __init__(self) -> None:
        self.asked: dict[PartKey, Entry] = {}  # their pixels have not arrived
        self._arrived: dict[Entry, QueuedPart] = {}
        self._all: PriorityQueue[Entry] = PriorityQueue()
        self._runnable: PriorityQueue[Entry] = PriorityQueue()
        self._numbers = itertools.count()

    def ask(self, entry: Entry, finish_time: int) -> None:
        self.asked[entry.key] = entry
        self._all.add(entry, (finish_time, next(self._numbers)))

    def receive(self, delivery: Delivery, lora: Adapter | None = None) -> None:
        for part, pixels in delivery.parts():
            if entry := self.asked.pop((delivery.command.mm_hash, part.index), None):
                delivery.holders += 1
                self.put(
                    entry,
                    QueuedPart(pixels, part.keep, delivery, self._all.priorities[entry], lora),
                )

    def put(self, entry: Entry, part: QueuedPart) -> None:
        self._arrived[entry] = part
        self._all.add(entry, part.priority)
        self._runnable.add(entry, part.priority)

    def remove(self, entry: Entry) -> QueuedPart | None:
        if self.asked.get(entry.key) is entry:
            del self.asked[entry.key]
        self._all.discard(entry)
        self._runnable.discard(entry)
        return self._arrived.pop(entry, None)

    def pop_batch(self, max_tokens: int) -> dict[Entry, QueuedPart]:
        """The first parts that fit, and at least one, whichever requests they belong to.

        The tower runs with one adapter at a time, so a part with another one ends the batch.
        """
        batch: dict[Entry, QueuedPart] = {}
        while (entry := self._runnable.first()) and (entry.tokens <= max_tokens or not batch):
            lora = self._arrived[entry].lora
            if batch and digest_of(lora) != digest_of(next(iter(batch.values())).lora):
                break
            max_tokens -= entry.tokens
            batch[entry] = self._arrived[entry]
            self.remove(entry)
        return batch

    def tokens_ahead(self, finish_time: int, limit: int) -> int:
        """The queued tokens that run before those of `finish_time`. Counting stops at `limit`."""
        tokens = 0
        for entry in self._all:
            if tokens >= limit or self._all.priorities[entry][0] > finish_time:
                break
            tokens += entry.tokens
        return tokens
