"""Find the request that kills workers, by running the suspects in groups and halving the groups.

A trial runs one group on workers that other requests must leave. If a worker dies, the group's
suspects go on trial again in groups of half the size, and a suspect that was alone is the cause.
Other requests stay off those workers until the last trial has ended, so they resume only once.
With one guilty request among N, the trials cost about 2N prefills and log2(N) deaths.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from epd.errors import Preempted
from epd.router.replicas import AttemptChannel, Replica

_GATHER_SECONDS = 0.05  # before a trial, so that all the suspects of the last death have enrolled
_UNTRIED = 0  # the group size of suspects that have had no trial yet


class Quarantine:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._queues: dict[int, OrderedDict[AttemptChannel, None]] = defaultdict(OrderedDict)
        self._queued: dict[AttemptChannel, int] = {}  # each with the group size that it waits for
        self._group: set[AttemptChannel] = set()  # on trial now
        self._emptied: set[Replica] = set()  # for this trial
        self._reserved: set[str] = set()  # worker ids, so that a replacement is reserved too
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def trial(self, channel: AttemptChannel, group_size: int | None) -> Iterator[None]:
        """Within the block, the attempt gets no worker until its group's turn has come."""
        self._enqueue(channel, group_size or _UNTRIED)
        self._schedule()
        try:
            yield
        finally:
            if channel in self._queued:
                self._dequeue(channel)
            self._group.discard(channel)
            self._schedule()

    def allowed(self, channel: AttemptChannel, ready: list[Replica]) -> list[Replica]:
        """Which of a stage's replicas the attempt may use. Trials take as few as they can."""
        if channel in self._queued:
            return []
        if channel in self._group:
            return [r for r in ready if self.reserves(r) and not r.unresponsive] or ready
        return [replica for replica in ready if not self.reserves(replica)]

    def reserves(self, replica: Replica) -> bool:
        return replica.id in self._reserved

    def note_assigned(self, channel: AttemptChannel, replica: Replica) -> None:
        """When a trial first uses a replica, the other requests on the replica are preempted."""
        if channel in self._group and replica not in self._emptied:
            self._emptied.add(replica)
            self._reserved.add(replica.id)
            for other in replica.work.keys() - self._group:
                if other.movable:
                    other.fail(Preempted(f"{replica.id} is wanted to find what killed a worker."))

    def _enqueue(self, channel: AttemptChannel, size: int) -> None:
        self._queued[channel] = size
        self._queues[size][channel] = None

    def _dequeue(self, channel: AttemptChannel) -> None:
        size = self._queued.pop(channel)
        del self._queues[size][channel]
        if not self._queues[size]:
            del self._queues[size]

    def _schedule(self) -> None:
        if not self._group and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._next_trial)

    def _next_trial(self) -> None:
        self._timer = None
        self._emptied.clear()
        untried = list(self._queues.get(_UNTRIED, ()))
        for channel in untried:
            self._dequeue(channel)
            self._enqueue(channel, half(len(untried)))
        if not self._queues:
            self._reserved.clear()
            self._on_end()
            return
        size = max(self._queues)
        while len(self._group) < size and size in self._queues:
            self._dequeue(channel := next(iter(self._queues[size])))
            self._group.add(channel)
        for channel in self._group:
            channel.trial_size = len(self._group)
            channel.wakeup.set()


def half(suspects: int) -> int:
    return (suspects + 1) // 2
