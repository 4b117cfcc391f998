"""The workers as the router sees them: who is alive, who takes what, and whose event is whose."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager

from epd.config import Config
from epd.errors import Preempted, Unavailable, WorkerDied, WorkerLost
from epd.protocol.messages import Renew, Timed, Token
from epd.router.members import AttemptChannel, Member
from epd.router.traces import Traces
from epd.router.workers import WorkerClient

logger = logging.getLogger(__name__)

STAGE_NAMES = {"E": "encode", "P": "prefill", "D": "decode"}

_TICK_SECONDS = 0.25
_PING_SECONDS = 0.5
_SILENT_SECONDS = 1.25  # moving a request wrongly costs only its recompute, so this can be short
_CLOSED = "The server is shutting down."


class Fleet:
    def __init__(self, traces: Traces, config: Config) -> None:
        self.members: list[Member] = []
        self.stages = set("".join(config.replicas))
        self.on_death: Callable[[Member], None] = lambda member: None
        self._traces = traces
        self._config = config
        self._attempts: dict[str, AttemptChannel] = {}
        self._waiting: set[AttemptChannel] = set()  # for a stage to have a worker
        self._numbers = itertools.count(1)
        self._changed = asyncio.Event()
        self._closed = False
        self._solitude = asyncio.Lock()
        self._alone: AttemptChannel | None = None
        self._tasks: dict[Member, list[asyncio.Task[None]]] = {}

    def add(self, worker: WorkerClient) -> Member:
        self.members.append(member := Member(worker))
        loops = self._listen, self._watch, self._renew
        self._tasks[member] = [asyncio.create_task(loop(member)) for loop in loops]
        self._tasks[member].append(asyncio.create_task(member.clock.follow(worker)))
        self._announce()
        return member

    async def drain(self, member: Member) -> None:
        """Return when it holds nothing. Streams move at once; the other stages' work is brief."""
        if member.state == "ready":
            member.state = "draining"
        if "D" in member.role:
            self._move_from(member, "is draining")
        while member.work:
            # These may be waiting for the very worker that is to get this one's place.
            for attempt in member.work.keys() & self._waiting:
                attempt.fail(Preempted(f"{member.worker.info.id} is draining."))
            await asyncio.sleep(0.05)

    def remove(self, member: Member) -> None:
        self._retire(member)
        self.members.remove(member)

    def check(self) -> None:
        """Raises Unavailable unless a request could be served now."""
        if self._closed:
            raise Unavailable(_CLOSED)
        for stage in self.stages:
            if all(member.silent for member in self.ready(stage)):
                raise Unavailable(f"No {STAGE_NAMES[stage]} worker is ready.")

    def ready(self, stage: str = "") -> list[Member]:
        return [m for m in self.members if m.state == "ready" and stage in m.role]

    async def choose(
        self, attempt: AttemptChannel, stage: str, work: Callable[[Member], int]
    ) -> Member:
        """The one that would be done first, counting what it has and the `work` that this adds."""
        costs = {member: work(member) for member in await self.candidates(attempt, stage)}
        member = min(costs, key=lambda m: (m.backlog + costs[m], costs[m], m.chosen))
        return self.enlist(attempt, member, costs[member])

    def enlist(self, attempt: AttemptChannel, member: Member, work: int) -> Member:
        member.chosen = next(self._numbers)
        if attempt is self._alone:
            self._move_from(member, "is wanted for one request alone", but=attempt)
        return attempt.join(member, work)

    async def candidates(self, attempt: AttemptChannel, stage: str) -> list[Member]:
        """Those that may take the attempt. If there is none, wait for one."""
        self._waiting.add(attempt)
        try:
            async with asyncio.timeout(seconds := self._config.recovery_seconds):
                while not (members := self._open_to(attempt, stage)):
                    await self._changed.wait()
        except TimeoutError:
            name = STAGE_NAMES[stage]
            raise Unavailable(f"No {name} worker was ready within {seconds:g} s.") from None
        finally:
            self._waiting.remove(attempt)
        best = min((m.silent, m in attempt.shunned) for m in members)
        return [m for m in members if (m.silent, m in attempt.shunned) == best]

    @contextmanager
    def attempt(
        self, request_id: str, movable: bool, shunned: Collection[Member] = ()
    ) -> Iterator[AttemptChannel]:
        """However the block ends, the workers release what the attempt holds."""
        attempt = AttemptChannel(f"{request_id}/{next(self._numbers)}", movable, frozenset(shunned))
        self._attempts[attempt.id] = attempt
        try:
            yield attempt
        finally:
            del self._attempts[attempt.id]
            attempt.keep_only()

    @asynccontextmanager
    async def alone(self, attempt: AttemptChannel) -> AsyncIterator[None]:
        """Meanwhile it shares no worker: others on those that it takes are moved, or wait."""
        async with self._solitude:
            self._alone = attempt
            try:
                yield
            finally:
                self._alone = None
                self._announce()

    def close(self) -> None:
        self._closed = True
        for attempt in self._attempts.values():
            attempt.fail(Unavailable(_CLOSED))
        for task in itertools.chain(*self._tasks.values()):
            task.cancel()
        self._announce()

    def _open_to(self, attempt: AttemptChannel, stage: str) -> list[Member]:
        if self._closed:
            raise Unavailable(_CLOSED)
        if attempt.error:
            raise attempt.error
        taken = self._alone.members if self._alone and self._alone is not attempt else ()
        return [member for member in self.ready(stage) if member not in taken]

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _move_from(self, member: Member, reason: str, but: AttemptChannel | None = None) -> None:
        for attempt in list(member.work):
            if attempt.movable and attempt is not but:
                attempt.fail(Preempted(f"{member.worker.info.id} {reason}."))

    def _retire(self, member: Member) -> None:
        member.state, name = "dead", member.worker.info.id
        for task in self._tasks.pop(member, ()):
            task.cancel()
        for attempt in list(member.work):
            attempt.fail((WorkerDied if attempt.reached(member) else WorkerLost)(f"{name} died."))

    def _bury(self, member: Member, cause: object) -> None:
        logger.error("%s died: %s", member.worker.info.id, cause)
        self._retire(member)
        self.on_death(member)

    async def _listen(self, member: Member) -> None:
        try:
            await member.clock.set(member.worker)
            async for events in member.worker.events():
                for event in events:
                    if not isinstance(event, Token):
                        self._traces.observe(member.worker.info.id, member.clock.offset, event)
                    attempt = self._attempts.get(event.request_id)
                    if attempt and attempt in member.work and not isinstance(event, Timed):
                        try:
                            attempt.hear(member, event)
                        except Exception as error:  # or all of the worker's requests would hang
                            attempt.fail(error)
        except Exception as error:  # whatever ended them, no request may wait for more events
            self._bury(member, error)

    async def _watch(self, member: Member) -> None:
        """Time is counted in this loop's own ticks, so that a stall here condemns no worker."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            ping, waited = asyncio.ensure_future(member.worker.ping()), 0.0
            try:
                while not (await asyncio.wait([ping], timeout=_TICK_SECONDS))[0]:
                    waited += _TICK_SECONDS
                    if waited >= self._config.heartbeat_seconds:
                        raise WorkerLost(f"it did not answer for {waited:g} s")
                    if waited >= _SILENT_SECONDS:
                        self._suspect(member)
                ping.result()
            except WorkerLost as error:
                return self._bury(member, error)
            finally:
                ping.cancel()
            member.silent = False

    def _suspect(self, member: Member) -> None:
        member.silent = True
        if all(any(not m.silent for m in self.ready(stage)) for stage in member.role):
            self._move_from(member, "does not answer")

    async def _renew(self, member: Member) -> None:
        while True:
            await asyncio.sleep(self._config.lease_seconds / 4)
            if member.work:
                member.worker.send(Renew(tuple(attempt.id for attempt in member.work)))
