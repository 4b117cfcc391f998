"""Embeddings by `mm_hash`, in memory of a fixed size.

An encode worker fills its cache by computing, and a prefill worker by pulling. In a worker that
does both, the two stages share one cache, so that nothing is copied.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from epd.errors import EpdError, RequestError
from epd.kernels.device import upload
from epd.protocol.handles import Extent
from epd.protocol.messages import EmbeddingFormat
from epd.protocol.prompt import PartKey
from epd.transfer.tensors import region_of

_BLOCK_ROWS = 16


@dataclass(eq=False, slots=True)
class Entry:
    key: PartKey
    tokens: int
    blocks: list[int]
    holders: int = 0
    producer: str | None = None  # the request that is to provide the embeddings
    ready: bool = False
    error: EpdError | None = None  # why it will never be ready

    @property
    def unclaimed(self) -> bool:
        return not (self.ready or self.error) and self.producer is None

    def rows(self) -> list[int]:
        rows = [block * _BLOCK_ROWS + row for block in self.blocks for row in range(_BLOCK_ROWS)]
        return rows[: self.tokens]


class EncoderCache:
    def __init__(
        self, nbytes: int, width: int, dtype: torch.dtype, device: torch.device, model: str
    ) -> None:
        self._size = max(nbytes // (_BLOCK_ROWS * width * dtype.itemsize), 1)
        self.table = torch.empty(self._size * _BLOCK_ROWS, width, dtype=dtype, device=device)
        self.region = region_of(self.table.view(self._size, -1))
        self.nbytes = self.table.nbytes
        self._block_bytes = self.nbytes // self._size
        self.origin = EmbeddingFormat(width, str(dtype).removeprefix("torch."), model)
        self._free = list(reversed(range(self._size)))
        self._entries: dict[PartKey, Entry] = {}
        self._idle: OrderedDict[Entry, None] = OrderedDict()  # ready, not held; oldest first
        self._idle_blocks = 0
        # Each is called when an entry becomes ready, fails, is unclaimed, or is dropped unfilled.
        self.listeners: list[Callable[[Entry], None]] = []
        self.releases = 0  # a refused `acquire` can succeed only after this count has grown

    @property
    def used_bytes(self) -> int:
        return (self._size - len(self._free)) * self._block_bytes

    @property
    def held_bytes(self) -> int:
        return self.used_bytes - self._idle_blocks * self._block_bytes

    def __contains__(self, key: PartKey) -> bool:
        return key in self._entries

    def check_fits(self, parts: Mapping[PartKey, int]) -> None:
        if (blocks := sum(map(_blocks_for, parts.values()))) > self._size:
            raise RequestError(
                f"The request's media need {blocks * self._block_bytes:,} bytes of "
                f"embeddings, and the encoder cache holds {self.nbytes:,}. Send fewer "
                'images or frames, use detail "low", or raise encoder_cache_bytes.',
                "messages",
            )

    def acquire(self, parts: Mapping[PartKey, int]) -> dict[PartKey, Entry] | None:
        """Hold an entry for every part, or none: requests that held a few could deadlock."""
        known = [self._entries[key] for key in parts if key in self._entries]
        new = {key: tokens for key, tokens in parts.items() if key not in self._entries}
        evictable = self._idle_blocks - sum(len(e.blocks) for e in known if e in self._idle)
        if sum(map(_blocks_for, new.values())) > len(self._free) + evictable:
            return None
        self.hold(known)
        for key, tokens in new.items():
            self._entries[key] = Entry(key, tokens, self._allocate(_blocks_for(tokens)), holders=1)
        return {key: self._entries[key] for key in parts}

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.holders += 1
            if entry in self._idle:
                self._unmark_idle(entry)

    def release(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.holders -= 1
            if entry.holders:
                continue
            self.releases += 1
            if entry.ready:
                self._idle[entry] = None
                self._idle_blocks += len(entry.blocks)
            else:
                self._drop(entry)
                self._announce(entry)

    def write(self, entry: Entry, embeddings: Tensor) -> None:
        """Queue the copy on the device. It needs no lock, as long as the caller holds `entry`."""
        self.table[upload(entry.rows(), self.table.device)] = embeddings.to(self.table.dtype)

    def mark_ready(self, entry: Entry) -> None:
        entry.ready = True
        self._announce(entry)

    def unclaim(self, entry: Entry) -> None:
        """The entry's producer has left, so another request must provide the embeddings."""
        entry.producer = None
        self._announce(entry)

    def fail(self, entry: Entry, error: EpdError) -> None:
        """The requests that hold the entry share the error. Later requests get a new entry."""
        entry.error = error
        self._forget(entry)
        self._announce(entry)

    def extents(self, entry: Entry) -> list[Extent]:
        *whole, (start, length) = self.region.extents(entry.blocks)
        unused = -entry.tokens % _BLOCK_ROWS * self._block_bytes // _BLOCK_ROWS
        return [*whole, (start, length - unused)]

    def _announce(self, entry: Entry) -> None:
        for listener in self.listeners:
            listener(entry)

    def _allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            oldest = next(iter(self._idle))
            self._unmark_idle(oldest)
            self._drop(oldest)
        return [self._free.pop() for _ in range(count)]

    def _unmark_idle(self, entry: Entry) -> None:
        del self._idle[entry]
        self._idle_blocks -= len(entry.blocks)

    def _drop(self, entry: Entry) -> None:
        self._forget(entry)
        self._free += reversed(entry.blocks)

    def _forget(self, entry: Entry) -> None:
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]


def _blocks_for(tokens: int) -> int:
    return -(-tokens // _BLOCK_ROWS)
