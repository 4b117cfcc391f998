"""Keep a topology's replicas running: start them, replace the dead, and change their number."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from epd.config import Role, parse_topology
from epd.errors import ConfigError, EpdError, Unavailable
from epd.router.replicas import Replica
from epd.router.router import Router
from epd.router.workers import WorkerClient

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30
_STABLE_SECONDS = 60  # a replica that has lived so long is replaced without delay


class Launcher(Protocol):
    def lack(self, replicas: Mapping[Role, int], instead: bool) -> str | None:
        """What keeps these from running beside, or `instead` of, those that run."""

    async def plan(self, replicas: Mapping[Role, int]) -> None:
        """Reserve places for them together, or raise ConfigError."""

    async def start(self, worker_id: str, role: Role) -> tuple[WorkerClient, int | None]:
        """A loaded worker, and how many tokens its KV pool holds."""

    def stop(self, worker: WorkerClient) -> None: ...


@dataclass(eq=False, slots=True)
class ReplicaSlot:
    """One replica of the topology, whichever worker fills it now."""

    id: str
    role: Role
    replica: Replica | None = None
    starting: asyncio.Task[None] | None = None
    since: float = 0.0
    failures: int = 0  # in quick succession
    closing: bool = False


class Supervisor:
    def __init__(self, router: Router, launcher: Launcher) -> None:
        self.topology = ""
        self.slots: list[ReplicaSlot] = []
        self._router = router
        self._registry = router.registry
        self._launcher = launcher
        self._scaling = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()
        self._registry.on_death = self._replace

    async def scale(self, topology: str) -> None:
        self._changes.add(change := asyncio.create_task(self._change(topology)))
        try:
            await asyncio.wait([change])
        finally:
            change.cancel()
            self._changes.discard(change)
        if change.cancelled():
            raise Unavailable(f"The server shut down before {topology} ran.")
        change.result()

    async def _change(self, topology: str) -> None:
        """New replicas start before old ones drain, unless the cluster has no room for both."""
        async with self._scaling:
            wanted = Counter(parse_topology(topology))
            running = self._counts()
            missing = wanted - running
            if self.slots and missing and (lack := self._launcher.lack(wanted, instead=True)):
                raise ConfigError(f"The workers of {topology} do not fit: {lack}.")
            surplus = self._surplus(running - wanted)
            try:
                while surplus and missing and self._launcher.lack(missing, instead=False):
                    await self._remove_slot(surplus.pop(0))
                await self._add_slots(missing)
                await asyncio.gather(*map(self._remove_slot, surplus))
            except EpdError:
                await self._restore(running)
                raise
            finally:
                counts = self._counts()
                order = sorted(counts, key=lambda role: ("EPD".index(role[0]), len(role)))
                self.topology = "".join(f"{counts[role]}{role}" for role in order)

    def close(self) -> None:
        for change in self._changes:
            change.cancel()
        for slot in self.slots:
            slot.closing = True
            if slot.starting:
                slot.starting.cancel()

    def _surplus(self, counts: Mapping[Role, int]) -> list[ReplicaSlot]:
        """Of each role, those without a worker that answers, and then the newest."""
        slots = sorted(
            self.slots, key=lambda p: (bool(p.replica and not p.replica.unresponsive), -p.since)
        )
        return [p for role, n in counts.items() for p in [p for p in slots if p.role == role][:n]]

    async def _restore(self, running: Counter[Role]) -> None:
        """Go back to what ran before a change that failed half way."""
        if running:
            await asyncio.gather(*map(self._remove_slot, self._surplus(self._counts() - running)))
            await self._add_slots(running - self._counts())

    def _counts(self) -> Counter[Role]:
        return Counter(slot.role for slot in self.slots)

    async def _add_slots(self, missing: Mapping[Role, int]) -> None:
        await self._launcher.plan(missing)
        slots = []
        for role in Counter(missing).elements():
            taken = {slot.id for slot in self.slots}
            name = next(f"{role}{n}" for n in itertools.count() if f"{role}{n}" not in taken)
            slots.append(ReplicaSlot(name, role))
            self.slots.append(slots[-1])
        starts = [asyncio.create_task(self._start_worker(slot)) for slot in slots]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            self.slots = [slot for slot in self.slots if slot.since or slot not in slots]

    async def _start_worker(self, slot: ReplicaSlot) -> None:
        worker, kv_tokens = await self._launcher.start(slot.id, slot.role)
        slot.replica, slot.since = self._registry.add(worker), time.monotonic()
        if kv_tokens and kv_tokens < self._router.context:
            # Any request that is accepted must be able to finish with a pool to itself.
            logger.warning(
                "The context is lowered from %s to %s tokens, which is what %s's KV pool holds.",
                f"{self._router.context:,}",
                f"{kv_tokens:,}",
                slot.id,
            )
            self._router.context = kv_tokens

    async def _remove_slot(self, slot: ReplicaSlot) -> None:
        slot.closing = True
        if slot.starting:
            slot.starting.cancel()
        if slot.replica:
            await self._registry.drain(slot.replica)
        self._stop_worker(slot)
        self.slots.remove(slot)

    def _stop_worker(self, slot: ReplicaSlot) -> None:
        if replica := slot.replica:
            slot.replica = None
            self._registry.remove(replica)
            self._launcher.stop(replica.worker)

    def _replace(self, replica: Replica) -> None:
        for slot in self.slots:
            if slot.replica is replica:
                self._stop_worker(slot)  # if it is only frozen, this ends it before it can wake
                if not slot.closing:
                    slot.starting = asyncio.create_task(self._restart_worker(slot))

    async def _restart_worker(self, slot: ReplicaSlot) -> None:
        if time.monotonic() - slot.since > _STABLE_SECONDS:
            slot.failures = 0
        while slot.replica is None:
            await asyncio.sleep(min(2 ** min(slot.failures, 10) - 1, _LONGEST_BACKOFF_SECONDS))
            slot.failures += 1
            try:
                await self._start_worker(slot)
            except Exception as error:
                logger.error("%s could not be replaced yet: %s", slot.id, error)
