"""Keep a topology's replicas running: start them, replace the dead, and change their number."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from epd.control.launcher import Launcher
from epd.control.membership import Member, Membership, WorkerHandle
from epd.control.slot import ReplicaSlot
from epd.control.tasks import Tasks
from epd.errors import ConfigError, EpdError, Unavailable
from epd.topology import Role, format_topology, parse_topology

logger = logging.getLogger(__name__)

_STABLE_SECONDS = 60  # a replica that has lived so long is replaced without delay


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        max_context: int,
        publish: Callable[[], Awaitable[object]],
        drain: Callable[[WorkerHandle], Awaitable[None]],
    ) -> None:
        """`publish` tells the gateways of a change, and may be awaited until they follow it."""
        self.topology = self.wanted = ""  # these differ during a change
        self.context = max_context  # lower than that while a worker's KV pool is smaller
        self.slots: list[ReplicaSlot] = []
        self._launcher = launcher
        self._max_context = max_context
        self._publish = publish
        self._drain = drain
        self._scaling = asyncio.Lock()
        self._tasks = Tasks()

    @property
    def members(self) -> tuple[Member, ...]:
        return tuple(
            Member(s.id, s.role, s.worker, s.kv_tokens, s.closing, s.extra) for s in self.slots
        )

    @property
    def replicas(self) -> Counter[Role]:
        """Those that run or are starting."""
        return Counter(slot.role for slot in self.slots if not slot.closing)

    @property
    def is_changing(self) -> bool:
        return self._scaling.locked()

    def adopt(self, known: Membership, wanted: str) -> None:
        """Take over an earlier controller's workers. Those that it was starting start anew."""
        self._launcher.keep_only(known.workers)
        self.topology, self.wanted, self.context = known.topology, wanted, known.context
        for member in known.members:
            if member.worker or (known.started and not member.extra):
                slot = ReplicaSlot(member.id, member.role, member.worker, member.kv_tokens)
                slot.since = time.monotonic()
                self.slots.append(slot)
                if not slot.worker:
                    slot.starting = self._tasks.start(self._restart_worker(slot))

    async def scale(self, topology: str) -> None:
        change = self._tasks.start(self._change(topology))
        try:
            await asyncio.wait([change])
        finally:
            change.cancel()
        if change.cancelled():
            raise Unavailable(f"The server shut down before {topology} ran.")
        change.result()

    async def resize(self, replicas: Mapping[Role, int]) -> None:
        """Begin a change of the roles' counts, and return. Another may begin before it ends."""
        async with self._scaling:
            for slot in await self._surplus(self.replicas - Counter(replicas)):
                self._remove_slot(slot)
            for slot in self._new_slots(Counter(replicas) - self.replicas):
                slot.extra, slot.starting = True, self._tasks.start(self._start_extra(slot))
            self._note_topology()
            self._publish()

    async def examine(self, key: str, cause: str, expected: bool) -> bool:
        """Whether a worker that a gateway has lost is alive. If it is not, it is replaced.

        The fault may be the gateway's own. A death is `expected` during a trial of suspect
        requests, for whose end other requests wait, so the replacement is not delayed then.
        """
        slot = next((s for s in self.slots if s.worker and s.worker.info.key == key), None)
        if not slot or not (worker := slot.worker):
            return False
        if await slot.responds():
            return True
        if slot.worker is worker:
            logger.error("%s died: %s", slot.id, cause)
            slot.worker = None
            self._publish()
            for other in self.slots:  # none of them may take the room that the replacement needs
                if other.extra and other.starting and not other.closing:
                    other.starting.cancel()
                    other.starting = self._tasks.start(self._start_extra(other))
            self._launcher.stop(worker)  # a worker that is only frozen must not wake again
            if expected:
                slot.failures = 0
            if not slot.closing:
                slot.starting = self._tasks.start(self._restart_worker(slot))
        return False

    def close(self) -> None:
        self._tasks.cancel()
        for slot in self.slots:
            slot.closing = True

    async def _change(self, topology: str) -> None:
        """New replicas start before old ones drain, unless the cluster has no room for both."""
        async with self._scaling:
            await self._end_resizing()
            wanted = Counter(parse_topology(topology))
            running = self.replicas
            missing = wanted - running
            if self.slots and missing and (lack := self._launcher.lack(wanted, instead=True)):
                raise ConfigError(f"The workers of {topology} do not fit: {lack}.")
            self.wanted = topology
            try:
                surplus = await self._surplus(running - wanted)
                while surplus and missing and self._launcher.lack(missing, instead=False):
                    await self._remove_slot(surplus.pop(0))
                await self._add_slots(missing)
                await asyncio.gather(*map(self._remove_slot, surplus))
            except EpdError:
                await self._restore(running)
                raise
            finally:
                self._note_topology()
                self._update_context()
                published = self._publish()
            await published

    async def _end_resizing(self) -> None:
        """Give up the extra replicas that do not run yet, and let the drains end."""
        for slot in self.slots:
            if slot.extra and not slot.closing:
                self._remove_slot(slot)
        await _until(lambda: not any(slot.closing for slot in self.slots))

    def _note_topology(self) -> None:
        counts = Counter(slot.role for slot in self.slots if not (slot.closing or slot.extra))
        self.topology = self.wanted = format_topology(counts)

    async def _surplus(self, counts: Mapping[Role, int]) -> list[ReplicaSlot]:
        """The slots to remove: first those without a responsive worker, and then the newest."""
        slots = [slot for slot in self.slots if slot.role in counts and not slot.closing]
        responsive = dict(
            zip(slots, await asyncio.gather(*map(ReplicaSlot.responds, slots)), strict=True)
        )
        slots.sort(key=lambda slot: (responsive[slot], not slot.extra, -slot.since))
        return [s for role, n in counts.items() for s in [s for s in slots if s.role == role][:n]]

    async def _restore(self, running: Counter[Role]) -> None:
        """Go back to what ran before a change that failed half way."""
        if running:
            surplus = await self._surplus(self.replicas - running)
            await asyncio.gather(*map(self._remove_slot, surplus))
            await self._add_slots(running - self.replicas)

    def _new_slots(self, missing: Mapping[Role, int]) -> list[ReplicaSlot]:
        slots = []
        for role in Counter(missing).elements():
            taken = {slot.id for slot in self.slots}
            name = next(f"{role}{n}" for n in itertools.count() if f"{role}{n}" not in taken)
            slots.append(ReplicaSlot(name, role))
            self.slots.append(slots[-1])
        return slots

    async def _add_slots(self, missing: Mapping[Role, int]) -> None:
        await self._launcher.plan(missing)
        slots = self._new_slots(missing)
        self._publish()
        # Decode takes longest to load, so it gets the process that Ray has ready.
        ordered = sorted(slots, key=lambda slot: "D" not in slot.role)
        starts = [asyncio.create_task(self._start_worker(slot)) for slot in ordered]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            self.slots = [slot for slot in self.slots if slot.since or slot not in slots]

    async def _start_worker(self, slot: ReplicaSlot) -> None:
        slot.worker, slot.kv_tokens = await self._launcher.start(slot.id, slot.role)
        slot.since = time.monotonic()
        if slot.extra:
            slot.extra = False
            self._note_topology()
        self._update_context()
        await self._publish()

    def _update_context(self) -> None:
        """Offer no more context than the smallest KV pool holds, so any request can finish."""
        old = self.context
        pools = {slot.id: slot.kv_tokens for slot in self.slots if slot.kv_tokens}
        # A slot that has had no worker yet may get a small pool, so the context does not grow.
        settled = self.slots and all(slot.since for slot in self.slots)
        self.context = min([self._max_context if settled else old, *pools.values()])
        if self.context < old:
            logger.warning(
                "The context is lowered from %s to %s tokens, which is what %s's KV pool holds.",
                f"{old:,}",
                f"{self.context:,}",
                min(pools, key=pools.__getitem__),
            )
        elif self.context > old:
            logger.info("The context is raised to %s tokens.", f"{self.context:,}")

    def _remove_slot(self, slot: ReplicaSlot) -> asyncio.Future[None]:
        """The removal goes on whether or not it is awaited."""
        slot.closing = True
        if slot.starting:
            slot.starting.cancel()
        return asyncio.shield(self._tasks.start(self._drain_and_stop(slot)))

    async def _drain_and_stop(self, slot: ReplicaSlot) -> None:
        if slot.worker:
            self._publish()
            await self._drain(slot.worker)
        self.slots.remove(slot)
        if not self.is_changing:  # a change does this at its end
            self._update_context()
        await self._publish()  # before the worker ends, so that no gateway takes that for a death
        if slot.worker:
            self._launcher.stop(slot.worker)

    async def _restart_worker(self, slot: ReplicaSlot) -> None:
        if time.monotonic() - slot.since > _STABLE_SECONDS:
            slot.failures = 0
        while True:
            await slot.back_off()
            try:
                return await self._start_worker(slot)
            except Exception as error:
                logger.error("%s could not be replaced yet: %s", slot.id, error)

    async def _start_extra(self, slot: ReplicaSlot) -> None:
        """Drains go first, to stay within a budget, and replacements, to keep their room."""
        while True:
            await slot.back_off()
            await _until(lambda: all(not s.closing and (s.worker or s.extra) for s in self.slots))
            try:
                await self._launcher.wait_for_room(slot.role)
                return await self._start_worker(slot)
            except Exception as error:
                logger.error("%s could not be started yet: %s", slot.id, error)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
