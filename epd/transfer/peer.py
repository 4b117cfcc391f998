"""Another rank's KV pool, as rank 0 sees it. Rank 0 decides, and the rank moves the bytes."""

import itertools
import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from epd.errors import EpdError, WorkerLost
from epd.layers.ranks import Ranks, Topic
from epd.protocol.handles import Extent, Handle
from epd.transfer.region import Bytes, MemoryDescriptor, Region


@dataclass(frozen=True, slots=True)
class PullCommand:
    number: int
    handle: Handle
    wanted: list[Extent]
    targets: list[Extent]
    agents: Mapping[str, bytes]


@dataclass(frozen=True, slots=True)
class CopyCommand:
    """Answered by the bytes."""

    extents: list[Extent]


@dataclass(frozen=True, slots=True)
class PullResult:
    number: int
    error: EpdError | None


class PeerRegion(Region):
    def __init__(self, descriptor: MemoryDescriptor, ranks: Ranks, rank: int) -> None:
        super().__init__(descriptor)
        self.lost: WorkerLost | None = None
        self._ranks = ranks
        self._rank = rank
        self._numbers = itertools.count()
        self._pulled: dict[int, PullResult] = {}
        self._copies: queue.SimpleQueue[Bytes | WorkerLost] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name=f"rank-{rank}", daemon=True)
        self._listener.start()

    def copy_out(self, extents: list[Extent], target: Bytes) -> None:
        self._ranks.send(self._rank, Topic.ORDER, CopyCommand(extents))
        if isinstance(data := self._copies.get(), WorkerLost):
            raise data
        target[:] = data

    def pull(
        self,
        handle: Handle,
        wanted: list[Extent],
        targets: list[Extent],
        agents: Mapping[str, bytes],
    ) -> Iterator[None]:
        order = PullCommand(next(self._numbers), handle, wanted, targets, agents)
        self._ranks.send(self._rank, Topic.ORDER, order)
        while order.number not in self._pulled:
            yield
        if error := self._pulled.pop(order.number).error:
            raise error

    def close(self) -> None:
        with suppress(WorkerLost):
            self._ranks.send(self._rank, Topic.ORDER, None)
        self._listener.join()

    def _listen(self) -> None:
        try:
            while (report := self._ranks.receive(self._rank, Topic.REPORT)) is not None:
                if isinstance(report, PullResult):
                    self._pulled[report.number] = report
                elif isinstance(report, WorkerLost):
                    self.lost = report
                else:
                    self._copies.put(report)
        except WorkerLost as error:
            self.lost = error
            self._copies.put(error)
