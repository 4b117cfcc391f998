"""Where an encoder's pixels arrive, and stay until the tower has read them."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from epd.protocol.handles import Extent
from epd.protocol.messages import PartLayout, SupplyPixels
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.pulls import Pull, Read
from epd.transfer.region import Bytes, HostRegion
from epd.transfer.transfers import Transfers


@dataclass(eq=False, slots=True)
class Delivery:
    """One item's pixels. Their slot is freed when the last holder releases the delivery."""

    command: SupplyPixels
    holders: int = 1
    slot: Extent | None = None
    data: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    start: float = 0.0

    def parts(self) -> Iterator[tuple[PartLayout, Bytes]]:
        """Each part's layout, and a view of its pixels."""
        rest = self.data
        for part in self.command.parts:
            pixels, rest = np.split(rest, [math.prod(part.shape)])
            yield part, pixels.reshape(part.shape)


class PixelInbox:
    def __init__(self, pool: BufferPool, transfers: Transfers) -> None:
        self._pool = pool
        self._transfers = transfers
        self._without_room: OrderedDict[Delivery, None] = OrderedDict()  # oldest first
        self._is_full = False  # for the oldest of those
        self._ended: dict[Delivery, Pull] = {}
        self._uncollected: dict[str, set[Delivery]] = {}  # by request
        transfers.register(pool.region)

    def expect(self, command: SupplyPixels) -> None:
        self._without_room[delivery := Delivery(command)] = None
        self._uncollected.setdefault(command.request_id, set()).add(delivery)

    def collect(self) -> list[tuple[Delivery, Pull]]:
        """The deliveries that have arrived or failed. The caller must release each."""
        # In order, or small items would starve a large one.
        while self._without_room and not self._is_full:
            if self._start(oldest := next(iter(self._without_room))):
                del self._without_room[oldest]
            else:
                self._is_full = True
        ended, self._ended = self._ended, {}
        for delivery in ended:
            self._uncollected[delivery.command.request_id].remove(delivery)
        return list(ended.items())

    def cancel(self, request_id: str) -> None:
        """Call this for every request that ends."""
        for delivery in self._uncollected.pop(request_id, ()):
            self._without_room.pop(delivery, None)
            self._ended.pop(delivery, None)
            self.release(delivery)

    def release(self, delivery: Delivery) -> None:
        delivery.holders -= 1
        if not delivery.holders:
            self._is_full = False
            if delivery.slot:
                self._pool.free(delivery.slot)

    def _on_result(self, delivery: Delivery, pull: Pull) -> None:
        if delivery in self._uncollected.get(delivery.command.request_id, ()):
            self._ended[delivery] = pull

    def _start(self, delivery: Delivery) -> bool:
        command, region = delivery.command, self._pool.region
        nbytes = sum(math.prod(part.shape) for part in command.parts)
        # An item this large did not fit the gateway's pool either, so it does not come by NIXL.
        if nbytes > self._pool.nbytes:
            region, start = HostRegion(np.empty(nbytes, np.uint8)), 0
        elif slot := self._pool.allocate(nbytes):
            delivery.slot, start = slot, slot[0]
        else:
            return False
        delivery.data, delivery.start = region.data[start : start + nbytes], time.time()
        delivery.holders += 1
        read = Read(command.handle, region, [(start, nbytes)])
        on_result = partial(self._on_result, delivery)
        self._transfers.pulls.pull(
            [read], command.agents, lambda _: self.release(delivery), on_result=on_result
        )
        return True
