"""A worker as the router sees it, and an attempt at a request."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from epd.errors import Preempted, WorkerLost
from epd.protocol.handles import Transports
from epd.protocol.messages import (
    Encoded,
    Event,
    Failed,
    NeedPixels,
    Order,
    Release,
    Renew,
    Reserved,
    Stop,
)
from epd.router.clock import Clock
from epd.router.workers import WorkerClient

_REMEMBERED = 1 << 15  # items and prefix blocks, for each worker
_UNREAD_EVENTS = 4096


@dataclass(eq=False, slots=True)
class Replica:
    worker: WorkerClient
    state: Literal["ready", "draining", "dead"] = "ready"
    unresponsive: bool = False  # it is late to answer, and perhaps dead
    work: dict["AttemptChannel", int] = field(default_factory=dict)  # who may hold something here
    chosen: int = 0  # when it last was
    clock: Clock = field(default_factory=Clock)
    _cached: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)

    @property
    def role(self) -> str:
        return self.worker.info.role

    @property
    def transports(self) -> Transports:
        return self.worker.info.transports

    @property
    def backlog(self) -> int:
        return sum(self.work.values())

    def may_have(self, key: Hashable) -> bool:
        """A hint: the worker decides what it keeps."""
        return key in self._cached

    def remember(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._cached[key] = None
            self._cached.move_to_end(key)
        while len(self._cached) > _REMEMBERED:
            self._cached.popitem(last=False)

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._cached.pop(key, None)


class AttemptChannel:
    """One try at a request. Workers know it by its own id, so a late event misleads no other.

    Only `receive` raises, so a token that an answer has taken always reaches the client.
    """

    def __init__(self, attempt_id: str, movable: bool, avoided: frozenset[Replica]) -> None:
        self.id = attempt_id
        self.movable = movable  # whether another attempt could take over
        self.avoided = avoided  # the workers of an earlier one, between which a pull failed
        self.replicas: set[Replica] = set()  # every one that it has used
        self.error: BaseException | None = None
        self.on_encoder_event: Callable[[Replica, NeedPixels | Encoded], None] = lambda *_: None
        self._first_commands: dict[Replica, int] = {}
        self._reserved = asyncio.Event()  # or failed
        self._inbox: asyncio.Queue[Event] = asyncio.Queue()

    def join(self, replica: Replica, work: int) -> Replica:
        """From now on the attempt counts as the worker's load, and fails if the worker dies."""
        if replica.state == "dead":
            self.fail(WorkerLost(f"{replica.worker.info.id} died."))
        elif not self.error:
            replica.work[self] = work
            self.replicas.add(replica)
        return replica

    def send(self, replica: Replica, command: Order | Stop) -> None:
        if self in replica.work:
            replica.worker.send(command)
            self._first_commands.setdefault(replica, replica.worker.sent)

    def reached(self, replica: Replica) -> bool:
        """Whether the worker is known to have taken it up."""
        return (
            replica in self._first_commands
            and self._first_commands[replica] <= replica.worker.taken
        )

    async def reservation(self, seconds: float | None) -> None:
        """Wait until decode has taken its blocks. If it has not within `seconds`, give way."""
        try:
            async with asyncio.timeout(seconds):
                await self._reserved.wait()
        except TimeoutError:
            self.fail(Preempted("Decode had no room."))

    async def receive(self) -> Event:
        event = await self._inbox.get()
        if isinstance(event, Failed):
            raise event.error
        return event

    def on_event(self, replica: Replica, event: Event) -> None:
        if isinstance(event, NeedPixels | Encoded):
            self.on_encoder_event(replica, event)
        else:
            self.deliver(event)

    def deliver(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.fail(event.error)
        elif isinstance(event, Reserved):
            self._reserved.set()
        elif self._inbox.qsize() >= _UNREAD_EVENTS and self.movable:
            self.fail(Preempted("The client did not read its answer."))  # it resumes if it reads on
        elif not self.error:
            self._inbox.put_nowait(event)

    def fail(self, error: BaseException) -> None:
        """Release everything at once. What has arrived so far can still be received."""
        if not self.error:
            self.error = error
            self._reserved.set()
            self._inbox.put_nowait(Failed(self.id, error))
            self.keep_only()

    def hand_over(self, replica: Replica, seconds: float) -> None:
        """Leave its leases on the worker to whoever gets their handles, for so long."""
        if replica.work.pop(self, None) is not None:
            replica.worker.send(Renew((self.id,), seconds))

    def keep_only(self, *needed: Replica) -> None:
        """Release what the attempt holds on every other worker."""
        for replica in self.replicas.difference(needed):
            if replica.work.pop(self, None) is not None and replica.state != "dead":
                replica.worker.send(Release(self.id))
