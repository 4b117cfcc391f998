"""The workers as the router sees them: who is alive, who takes what, and whose event is whose."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager

from epd.config import Config
from epd.errors import Preempted, Unavailable, WorkerDied, WorkerLost
from epd.protocol.messages import Renew, Timed, Token
from epd.router.replicas import AttemptChannel, Replica
from epd.router.traces import Traces
from epd.router.workers import WorkerClient

logger = logging.getLogger(__name__)

STAGE_NAMES = {"E": "encode", "P": "prefill", "D": "decode"}

_TICK_SECONDS = 0.25
_PING_SECONDS = 0.5
_UNRESPONSIVE_SECONDS = (
    1.25  # moving a request wrongly costs only its recompute, so this can be short
)
_CLOSED = "The server is shutting down."


class WorkerRegistry:
    def __init__(self, traces: Traces, config: Config) -> None:
        self.replicas: list[Replica] = []
        self.stages = set("".join(config.replicas))
        self.on_death: Callable[[Replica], None] = lambda replica: None
        self._traces = traces
        self._config = config
        self._channels: dict[str, AttemptChannel] = {}
        self._waiting: set[AttemptChannel] = set()  # for a stage to have a worker
        self._numbers = itertools.count(1)
        self._changed = asyncio.Event()
        self._closed = False
        self._isolation = asyncio.Lock()
        self._alone: AttemptChannel | None = None
        self._tasks: dict[Replica, list[asyncio.Task[None]]] = {}

    def add(self, worker: WorkerClient) -> Replica:
        self.replicas.append(replica := Replica(worker))
        loops = self._listen, self._watch, self._renew
        self._tasks[replica] = [asyncio.create_task(loop(replica)) for loop in loops]
        self._tasks[replica].append(asyncio.create_task(replica.clock.follow(worker)))
        self._wake_waiters()
        return replica

    async def drain(self, replica: Replica) -> None:
        """Return when it holds nothing. Streams move at once; the other stages' work is brief."""
        if replica.state == "ready":
            replica.state = "draining"
        if "D" in replica.role:
            self._preempt_on(replica, "is draining")
        while replica.work:
            # These may be waiting for the very worker that is to get this one's place.
            for channel in replica.work.keys() & self._waiting:
                channel.fail(Preempted(f"{replica.worker.info.id} is draining."))
            await asyncio.sleep(0.05)

    def remove(self, replica: Replica) -> None:
        self._retire(replica)
        self.replicas.remove(replica)

    def check(self) -> None:
        """Raises Unavailable unless a request could be served now."""
        if self._closed:
            raise Unavailable(_CLOSED)
        for stage in self.stages:
            if all(replica.unresponsive for replica in self.ready(stage)):
                raise Unavailable(f"No {STAGE_NAMES[stage]} worker is ready.")

    def ready(self, stage: str = "") -> list[Replica]:
        return [m for m in self.replicas if m.state == "ready" and stage in m.role]

    async def choose(
        self, channel: AttemptChannel, stage: str, work: Callable[[Replica], int]
    ) -> Replica:
        """The one that would be done first, counting what it has and the `work` that this adds."""
        costs = {replica: work(replica) for replica in await self.candidates(channel, stage)}
        replica = min(costs, key=lambda m: (m.backlog + costs[m], costs[m], m.chosen))
        return self.assign(channel, replica, costs[replica])

    def assign(self, channel: AttemptChannel, replica: Replica, work: int) -> Replica:
        replica.chosen = next(self._numbers)
        if channel is self._alone:
            self._preempt_on(replica, "is wanted for one request alone", but=channel)
        return channel.join(replica, work)

    async def candidates(self, channel: AttemptChannel, stage: str) -> list[Replica]:
        """Those that may take the attempt. If there is none, wait for one."""
        self._waiting.add(channel)
        try:
            async with asyncio.timeout(seconds := self._config.recovery_seconds):
                while not (replicas := self._open_to(channel, stage)):
                    await self._changed.wait()
        except TimeoutError:
            name = STAGE_NAMES[stage]
            raise Unavailable(f"No {name} worker was ready within {seconds:g} s.") from None
        finally:
            self._waiting.remove(channel)
        best = min((m.unresponsive, m in channel.avoided) for m in replicas)
        return [m for m in replicas if (m.unresponsive, m in channel.avoided) == best]

    @contextmanager
    def open_channel(
        self, request_id: str, movable: bool, avoided: Collection[Replica] = ()
    ) -> Iterator[AttemptChannel]:
        """However the block ends, the workers release what the attempt holds."""
        channel = AttemptChannel(f"{request_id}/{next(self._numbers)}", movable, frozenset(avoided))
        self._channels[channel.id] = channel
        try:
            yield channel
        finally:
            del self._channels[channel.id]
            channel.keep_only()

    @asynccontextmanager
    async def alone(self, channel: AttemptChannel) -> AsyncIterator[None]:
        """Meanwhile it shares no worker: others on those that it takes are moved, or wait."""
        async with self._isolation:
            self._alone = channel
            try:
                yield
            finally:
                self._alone = None
                self._wake_waiters()

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.fail(Unavailable(_CLOSED))
        for task in itertools.chain(*self._tasks.values()):
            task.cancel()
        self._wake_waiters()

    def _open_to(self, channel: AttemptChannel, stage: str) -> list[Replica]:
        if self._closed:
            raise Unavailable(_CLOSED)
        if channel.error:
            raise channel.error
        taken = self._alone.replicas if self._alone and self._alone is not channel else ()
        return [replica for replica in self.ready(stage) if replica not in taken]

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _preempt_on(self, replica: Replica, reason: str, but: AttemptChannel | None = None) -> None:
        for channel in list(replica.work):
            if channel.movable and channel is not but:
                channel.fail(Preempted(f"{replica.worker.info.id} {reason}."))

    def _retire(self, replica: Replica) -> None:
        replica.state, name = "dead", replica.worker.info.id
        for task in self._tasks.pop(replica, ()):
            task.cancel()
        for channel in list(replica.work):
            channel.fail((WorkerDied if channel.reached(replica) else WorkerLost)(f"{name} died."))

    def _mark_dead(self, replica: Replica, cause: object) -> None:
        logger.error("%s died: %s", replica.worker.info.id, cause)
        self._retire(replica)
        self.on_death(replica)

    async def _listen(self, replica: Replica) -> None:
        try:
            await replica.clock.set(replica.worker)
            async for events in replica.worker.events():
                for event in events:
                    if not isinstance(event, Token):
                        self._traces.observe(replica.worker.info.id, replica.clock.offset, event)
                    channel = self._channels.get(event.request_id)
                    if channel and channel in replica.work and not isinstance(event, Timed):
                        try:
                            channel.on_event(replica, event)
                        except Exception as error:  # or all of the worker's requests would hang
                            channel.fail(error)
        except Exception as error:  # whatever ended them, no request may wait for more events
            self._mark_dead(replica, error)

    async def _watch(self, replica: Replica) -> None:
        """Time is counted in this loop's own ticks, so that a stall here condemns no worker."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            ping, waited = asyncio.ensure_future(replica.worker.ping()), 0.0
            try:
                while not (await asyncio.wait([ping], timeout=_TICK_SECONDS))[0]:
                    waited += _TICK_SECONDS
                    if waited >= self._config.heartbeat_seconds:
                        raise WorkerLost(f"it did not answer for {waited:g} s")
                    if waited >= _UNRESPONSIVE_SECONDS:
                        self._mark_unresponsive(replica)
                ping.result()
            except WorkerLost as error:
                return self._mark_dead(replica, error)
            finally:
                ping.cancel()
            replica.unresponsive = False

    def _mark_unresponsive(self, replica: Replica) -> None:
        replica.unresponsive = True
        if all(any(not m.unresponsive for m in self.ready(stage)) for stage in replica.role):
            self._preempt_on(replica, "does not answer")

    async def _renew(self, replica: Replica) -> None:
        while True:
            await asyncio.sleep(self._config.lease_seconds / 4)
            if replica.work:
                replica.worker.send(Renew(tuple(channel.id for channel in replica.work)))
