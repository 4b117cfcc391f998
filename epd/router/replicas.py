"""A worker as the router sees it, and the channel between an attempt and its workers."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from epd.errors import Preempted, WorkerError, WorkerLost
from epd.protocol.handles import Transports
from epd.protocol.messages import (
    Encoded,
    Event,
    Failed,
    Hint,
    LoadLora,
    NeedPixels,
    Release,
    Renew,
    Reserved,
    Stop,
    WorkCommand,
)
from epd.router.clock import Clock
from epd.router.workers import WorkerClient

_REMEMBERED = 1 << 15  # cache keys of items and prefix blocks, for each worker
_UNREAD_EVENTS = 4096

AnEvent = TypeVar("AnEvent", bound=Event)


@dataclass(eq=False, slots=True)
class Replica:
    worker: WorkerClient
    kv_tokens: int | None = None  # the size of its KV pool; an encoder has none
    state: Literal["ready", "draining", "dead"] = "ready"
    unresponsive: bool = False  # a ping is overdue, so the worker may be dead
    # The attempts that may hold something on the worker, each with its estimated work.
    work: dict["AttemptChannel", int] = field(default_factory=dict)
    gateway: str = ""  # the key of the gateway that this process is
    last_chosen: int = 0  # a sequence number, which breaks ties round robin
    clock: Clock = field(default_factory=Clock)
    _cached: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)
    _own_backlog: int = field(init=False)  # the sum of `work`
    _other_backlogs: dict[str, int] = field(default_factory=dict)  # by gateway
    _unshared: list[Hashable] | None = None  # cache keys; None unless a hint is about to be sent

    def __post_init__(self) -> None:
        self._own_backlog = sum(self.work.values())

    @property
    def backlog(self) -> int:
        """The work that all gateways have on the worker."""
        return self._own_backlog + sum(self._other_backlogs.values())

    @property
    def has_other_work(self) -> bool:
        """Whether the worker has more than one attempt, from any gateway."""
        return len(self.work) > 1 or self.backlog > self._own_backlog

    @property
    def id(self) -> str:
        return self.worker.info.id

    @property
    def role(self) -> str:
        return self.worker.info.role

    @property
    def transports(self) -> Transports:
        return self.worker.info.transports

    def holds(self, tokens: int) -> bool:
        return self.kv_tokens is None or tokens <= self.kv_tokens

    def set_work(self, channel: "AttemptChannel", work: int) -> None:
        self._own_backlog += work - self.work.get(channel, 0)
        self.work[channel] = work
        self._share()

    def remove_work(self, channel: "AttemptChannel") -> bool:
        """Returns whether the attempt was on this replica."""
        if work := self.work.pop(channel, None):
            self._own_backlog -= work
            self._share()
        return work is not None

    def may_have(self, key: Hashable) -> bool:
        """Whether the worker may have cached this. It is a hint, since the worker evicts freely."""
        return key in self._cached

    def remember(self, keys: Collection[Hashable]) -> None:
        self._note_cached(keys)
        self._share(keys)

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._cached.pop(key, None)

    def take_hint(self, hint: Hint) -> None:
        """Learn from another gateway. One that is new here is told all that this one knows."""
        if hint.backlog is None:
            self._other_backlogs.pop(hint.gateway, None)
            return
        is_new = hint.gateway not in self._other_backlogs
        self._other_backlogs[hint.gateway] = hint.backlog
        if is_new:
            self._share(self._cached)
        self._note_cached(hint.cached)

    def _note_cached(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._cached[key] = None
            self._cached.move_to_end(key)
        while len(self._cached) > _REMEMBERED:
            self._cached.popitem(last=False)

    def _share(self, keys: Iterable[Hashable] = ()) -> None:
        """Tell the other gateways, if there are any, in one hint for each turn of the loop."""
        if self._other_backlogs:
            if self._unshared is None:
                self._unshared = []
                asyncio.get_running_loop().call_soon(self._send_hint)
            self._unshared += keys

    def _send_hint(self) -> None:
        keys, self._unshared = tuple(self._unshared or ()), None
        if self.state != "dead":
            self.worker.send(Hint(self.gateway, self._own_backlog, keys))


class AttemptChannel:
    """Commands to, and events from, the workers of one attempt at a request.

    Each attempt has an id of its own, so a late event cannot mislead the next attempt. Only
    `receive` raises, so a token that was added to an answer always reaches the client.
    """

    def __init__(
        self, attempt_id: str, movable: bool, tokens: int, avoided: frozenset[Replica]
    ) -> None:
        self.id = attempt_id
        self.movable = movable  # whether another attempt could take over
        self.tokens = tokens  # the most that its sequence can reach, prompt included
        self.avoided = avoided  # the workers of an earlier attempt, between which a pull failed
        self.trial_size = 0  # the suspects in its group, once the quarantine has put it on trial
        self.wakeup = asyncio.Event()  # ends a wait for a worker
        self.replicas: set[Replica] = set()  # all that the attempt has used
        self.error: BaseException | None = None
        self.on_encoder_event: Callable[[Replica, NeedPixels | Encoded], None] = lambda *_: None
        self._first_commands: dict[Replica, int] = {}
        self._reserved = asyncio.Event()  # also set when the attempt fails
        self._inbox: asyncio.Queue[Event] = asyncio.Queue()

    def join(self, replica: Replica, work: int) -> Replica:
        """From now on the attempt counts as the worker's load, and fails if the worker dies."""
        if replica.state == "dead":
            self.fail(WorkerLost(f"{replica.id} died."))
        elif not self.error:
            replica.set_work(self, work)
            self.replicas.add(replica)
        return replica

    def send(self, replica: Replica, command: WorkCommand | Stop | LoadLora) -> None:
        if self in replica.work:
            replica.worker.send(command)
            self._first_commands.setdefault(replica, replica.worker.sent)

    def reached(self, replica: Replica) -> bool:
        """Whether the worker is known to have received a command of this attempt."""
        return (
            replica in self._first_commands
            and self._first_commands[replica] <= replica.worker.taken
        )

    async def reservation(self, seconds: float | None) -> None:
        """Wait until decode has reserved its KV blocks. After `seconds`, preempt the attempt."""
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

    async def expect(self, kind: type[AnEvent]) -> AnEvent:
        if not isinstance(event := await self.receive(), kind):
            raise WorkerError(f"A worker sent {type(event).__name__} in place of {kind.__name__}.")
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
            # The request resumes when the client reads on.
            self.fail(Preempted("The client did not read its answer."))
        elif not self.error:
            self._inbox.put_nowait(event)

    def fail(self, error: BaseException) -> None:
        """Release everything at once. What has arrived so far can still be received."""
        if not self.error:
            self.error = error
            self._reserved.set()
            self.wakeup.set()
            self._inbox.put_nowait(Failed(self.id, error))
            self.keep_only()

    def hand_over(self, replica: Replica, seconds: float) -> None:
        """Keep the attempt's leases on the worker for `seconds`, for whoever gets the handles."""
        if replica.remove_work(self):
            replica.worker.send(Renew((self.id,), seconds))

    def keep_only(self, *needed: Replica) -> None:
        """Release what the attempt holds on every other worker."""
        for replica in self.replicas.difference(needed):
            if replica.remove_work(self) and replica.state != "dead":
                replica.worker.send(Release(self.id))
