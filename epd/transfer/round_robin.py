"""A bound on the work of one poll, however many pulls, copies or segments there are."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

_PER_POLL = 64


class RoundRobin(Generic[Item]):
    """Things that must be polled. A poll holds the worker's lock, so it visits only a few."""

    def __init__(self) -> None:
        self._items: OrderedDict[Item, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def add(self, item: Item) -> None:
        self._items[item] = None

    def remove(self, item: Item) -> None:
        del self._items[item]

    def turn(self) -> list[Item]:
        """The items that have waited longest for a poll."""
        items = list(islice(self._items, _PER_POLL))
        for item in items:
            self._items.move_to_end(item)
        return items
