"""Another rank's KV pool, as rank 0 sees it. Rank 0 decides, and that rank moves the bytes."""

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
    """Answered by a `PullResult` with the same number."""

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


class Sender:
    """Sends messages to a rank, in order, from a thread: `Ranks.send` waits for the receiver."""

    def __init__(self, ranks: Ranks, rank: int, topic: Topic) -> None:
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=[ranks, rank, topic], name=f"to-rank-{rank}", daemon=True
        )
        self._thread.start()

    def send(self, message: object) -> None:
        self._messages.put(message)

    def close(self) -> None:
        """Send None, which ends the receiver's loop, after the messages that are queued."""
        self._messages.put(None)
        self._thread.join()

    def _run(self, ranks: Ranks, rank: int, topic: Topic) -> None:
        with suppress(WorkerLost):  # the thread that receives from that rank reports its loss
            while (message := self._messages.get()) is not None:
                ranks.send(rank, topic, message)
                del message  # it may be a whole prompt's KV
            ranks.send(rank, topic, None)


class PeerRegion(Region):
    def __init__(self, descriptor: MemoryDescriptor, ranks: Ranks, rank: int) -> None:
        super().__init__(descriptor)
        self.lost: WorkerLost | None = None
        self._ranks = ranks
        self._rank = rank
        self._numbers = itertools.count()
        self._results: dict[int, PullResult] = {}
        self._copying = threading.Lock()  # one copy at a time, since the bytes carry no number
        self._copies: queue.SimpleQueue[Bytes | WorkerLost] = queue.SimpleQueue()
        self._commands = Sender(ranks, rank, Topic.ORDER)
        self._listener = threading.Thread(target=self._listen, name=f"rank-{rank}", daemon=True)
        self._listener.start()

    def copy_out(self, extents: list[Extent], target: Bytes) -> None:
        with self._copying:
            self._commands.send(CopyCommand(extents))
            if isinstance(data := self._copies.get(), WorkerLost):
                self._copies.put(data)  # for the next copy
                raise data
        target[:] = data

    def pull(
        self,
        handle: Handle,
        wanted: list[Extent],
        targets: list[Extent],
        agents: Mapping[str, bytes],
    ) -> Iterator[None]:
        command = PullCommand(next(self._numbers), handle, wanted, targets, agents)
        self._commands.send(command)
        while command.number not in self._results:
            yield
        if error := self._results.pop(command.number).error:
            raise error

    def close(self) -> None:
        self._commands.close()
        self._listener.join()

    def _listen(self) -> None:
        try:
            while (report := self._ranks.receive(self._rank, Topic.REPORT)) is not None:
                if isinstance(report, PullResult):
                    self._results[report.number] = report
                elif isinstance(report, WorkerLost):
                    self._lose(report)
                else:
                    self._copies.put(report)
        except WorkerLost as error:
            self._lose(error)

    def _lose(self, error: WorkerLost) -> None:
        self.lost = error
        self._copies.put(error)
