"""Where an encoder's pixels land, and stay until the tower has read them."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from epd.protocol.handles import Extent
from epd.protocol.messages import PartLayout, SupplyPixels
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.pulls import Pull, Read
from epd.transfer.region import Bytes, HostRegion
from epd.transfer.transfers import Transfers


@dataclass(eq=False, slots=True)
class Delivery:
    """One item's pixels. Its slot is free again when its last holder lets go."""

    command: SupplyPixels
    holders: int = 1
    slot: Extent | None = None
    data: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    pull: Pull | None = None
    start: float = 0.0

    def parts(self) -> Iterator[tuple[PartLayout, Bytes]]:
        """Views of the landing slot."""
        rest = self.data
        for part in self.command.parts:
            pixels, rest = np.split(rest, [math.prod(part.shape)])
            yield part, pixels.reshape(part.shape)


class PixelInbox:
    def __init__(self, pool: BufferPool, transfers: Transfers) -> None:
        self._pool = pool
        self._transfers = transfers
        self._deliveries: list[Delivery] = []  # that have not been collected, oldest first
        transfers.register(pool.region)

    def expect(self, command: SupplyPixels) -> None:
        self._deliveries.append(Delivery(command))

    def collect(self) -> list[tuple[Delivery, Pull]]:
        """The deliveries that have landed or failed. The caller holds each, and must release it."""
        for delivery in self._deliveries:
            if delivery.pull is None and not self._start(delivery):
                break  # in order, or small items would starve a large one
        ended = [(d, p) for d in self._deliveries if (p := d.pull) and (p.succeeded or p.error)]
        for delivery, _ in ended:
            self._deliveries.remove(delivery)
        return ended

    def cancel(self, request_id: str) -> None:
        for delivery in [d for d in self._deliveries if d.command.request_id == request_id]:
            self._deliveries.remove(delivery)
            self.release(delivery)

    def release(self, delivery: Delivery) -> None:
        delivery.holders -= 1
        if not delivery.holders and delivery.slot:
            self._pool.free(delivery.slot)

    def _start(self, delivery: Delivery) -> bool:
        command, region = delivery.command, self._pool.region
        nbytes = sum(math.prod(part.shape) for part in command.parts)
        if nbytes > self._pool.nbytes:  # nor did it fit the sender's ring, so NIXL is not involved
            region, start = HostRegion(np.empty(nbytes, np.uint8)), 0
        elif slot := self._pool.allocate(nbytes):
            delivery.slot, start = slot, slot[0]
        else:
            return False
        delivery.data, delivery.start = region.data[start : start + nbytes], time.time()
        delivery.holders += 1
        read = Read(command.handle, region, [(start, nbytes)])
        delivery.pull = self._transfers.pulls.pull(
            [read], command.agents, lambda _: self.release(delivery)
        )
        return True
