"""Start and stop replicas on Ray, and exchange their NIXL metadata."""

import asyncio
import logging
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from epd.cluster.actor import EVENT_THREADS, RankActor, Started
from epd.cluster.links import End, introduce, update_peers
from epd.cluster.placement import Bundle, DemandTable, ResourceDemand, amounts_of
from epd.cluster.remote import RayWorker
from epd.cluster.reservations import Reservations, cluster_gpus
from epd.config import MAX_GATEWAYS, Config
from epd.control.controller import Store
from epd.control.membership import WorkerHandle
from epd.control.tasks import Tasks
from epd.errors import EpdError, WorkerLost, first_line
from epd.router.workers import WorkerInfo
from epd.topology import Role

logger = logging.getLogger(__name__)

_ACTOR_THREADS = 6
_CREATION_SECONDS = 900  # Ray gives itself 600 to install a runtime environment
_LOADING_HEARTBEATS = 4  # loading a large shared library holds the GIL for long


@dataclass(eq=False, slots=True)
class _RayReplica:
    demand: ResourceDemand
    bundle: Bundle
    actors: list[Any]
    worker: RayWorker | None = None  # None while it loads
    agents: dict[str, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Launched:
    """What the next controller must know, should this one die."""

    demands: DemandTable
    # Tensors pass between the workers, so all use one dtype: the fastest for the last stage.
    dtype: str
    groups: dict[Bundle, Any] = field(default_factory=dict)
    replicas: list[_RayReplica] = field(default_factory=list)


class RayLauncher:
    def __init__(
        self, config: Config, store: Store | None = None, for_server: bool = False
    ) -> None:
        """With a `store`, the workers outlive this process, and end with their placement groups."""
        self._config = config.without_keys()
        self._for_server = for_server  # whether the workers log in the config's format
        self._lifetime = None if store is None else "detached"
        self._store = {} if store is None else store
        self._state: _Launched = self._store.get("launcher") or _Launched(
            DemandTable(config, cluster_gpus()), config.dtype
        )
        self._demands = self._state.demands
        self._reservations = Reservations(self._state.groups, self._save)
        self._tasks = Tasks()
        self._dtype_known = asyncio.Event()
        self._dtype_role = max(config.replicas, key=lambda role: "EPD".index(role[-1]))
        self._unsplit_role = "".join(stage for stage in "EPD" if stage in config.topology)

    def lack(self, replicas: Mapping[Role, int], instead: bool) -> str | None:
        demands = self._demands.of_all(replicas)
        return (self._reservations.lack_in_all if instead else self._reservations.lack)(demands)

    async def plan(self, replicas: Mapping[Role, int]) -> None:
        await self._reservations.plan(self._demands.of_all(replicas))

    async def wait_for_room(self, role: Role) -> None:
        await self._reservations.plan_when_free(self._demands.of(role))

    async def start(self, worker_id: str, role: Role) -> tuple[WorkerHandle, int | None]:
        replica = await self._create(worker_id, self._demands.of(role))
        try:
            ranks = await self._load(replica.actors, role)
            if (capacity := ranks[0].capacity) is None:
                raise WorkerLost(f"{worker_id} has no rank 0.")
            places = tuple(rank.info for rank in ranks)
            info = WorkerInfo(worker_id, role, places, capacity.transports, capacity.fallbacks)
            replica.worker, replica.agents = RayWorker(replica.actors, info), ranks[0].agents
            self._save()
            await introduce((replica.worker, replica.agents), self._peers(replica), self._tasks)
        except BaseException:
            self._end(replica)
            raise
        facts = [ranks[0].info.device, self._state.dtype, f"{capacity.kernels} kernels"]
        facts += [f"{len(ranks)} ranks"] * (len(ranks) > 1)
        facts += [f"KV for {capacity.kv_tokens:,} tokens"] if capacity.kv_tokens else []
        logger.info("%s: %s, tensors by %s.", worker_id, ", ".join(facts), capacity.transports.best)
        return replica.worker, capacity.kv_tokens

    def stop(self, worker: WorkerHandle) -> None:
        for replica in list(self._state.replicas):
            if replica.worker and replica.worker.info == worker.info:
                self._end(replica)

    def keep_only(self, workers: Collection[WorkerHandle]) -> None:
        kept = [worker.info for worker in workers]
        for replica in list(self._state.replicas):
            if not replica.worker or replica.worker.info not in kept:
                self._end(replica)
        self._reservations.keep_only([(r.demand, r.bundle) for r in self._state.replicas])
        self._save()

    def close(self) -> None:
        while self._state.replicas:
            for actor in self._state.replicas.pop().actors:
                ray.kill(actor)
        self._reservations.close()

    def _save(self) -> None:
        self._store["launcher"] = self._state

    def _end(self, replica: _RayReplica) -> None:
        if replica not in self._state.replicas:  # `close` has ended it
            return
        self._state.replicas.remove(replica)
        for actor in replica.actors:
            ray.kill(actor)
        self._reservations.leave(replica.demand, replica.bundle)
        self._save()
        for peer, _ in self._peers(replica):
            self._tasks.start(update_peers(peer, {}, list(replica.agents)))

    async def _create(self, worker_id: str, demand: ResourceDemand) -> _RayReplica:
        bundle, group = await self._reservations.take(demand)
        amounts = amounts_of(demand.each)
        # A gateway's stream may linger for a while beside its replacement's.
        threads = {EVENT_THREADS: 2 * MAX_GATEWAYS}
        remote = ray.remote(concurrency_groups=threads)  # type: ignore[call-overload]
        actor_class = remote(RankActor).options(
            num_cpus=amounts.pop("CPU", 0),
            num_gpus=amounts.pop("GPU", 0),
            memory=int(amounts.pop("memory", 0)) or None,
            resources=amounts,
            max_concurrency=_ACTOR_THREADS,
            lifetime=self._lifetime,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
        )
        actors = [actor_class.remote(worker_id, demand, index) for index in range(demand.ranks)]
        self._state.replicas.append(replica := _RayReplica(demand, bundle, actors))
        self._save()
        return replica

    async def _load(self, actors: list[Any], role: Role) -> list[Started]:
        loading = asyncio.create_task(self._start_ranks(actors, role))
        watching = asyncio.create_task(self._watch(actors))
        try:
            await asyncio.wait([loading, watching], return_when=asyncio.FIRST_COMPLETED)
            return await (loading if loading.done() else watching)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, EpdError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise WorkerLost(
                f"A worker of role {role} died while it started. If memory ran out, lower "
                f"kv_cache_bytes or use fewer workers, as with --topology 1{self._unsplit_role}. "
                f"{first_line(error)}"
            ) from None
        finally:
            for task in (loading, watching):
                task.cancel()
            await asyncio.gather(loading, watching, return_exceptions=True)

    async def _start_ranks(self, actors: list[Any], role: Role) -> list[Started]:
        if self._for_server:
            await asyncio.gather(*(actor.log_as_server.remote(self._config) for actor in actors))
        if self._demands.of(role).num_gpus:
            gpus = await asyncio.gather(*(actor.gpu_ids.remote() for actor in actors))
            replica = [gpu for own in gpus for gpu in own]
            await asyncio.gather(*(actor.show_gpus.remote(replica) for actor in actors))
        await asyncio.gather(*(actor.import_stages.remote() for actor in actors))
        if self._state.dtype == "auto" and role == self._dtype_role:
            self._state.dtype = await actors[0].fastest_dtype.remote()
            self._dtype_known.set()
        elif self._state.dtype == "auto":
            await self._dtype_known.wait()
        settings = self._config, self._state.dtype, uuid.uuid4().hex
        return list(await asyncio.gather(*(a.start.remote(*settings) for a in actors)))

    async def _watch(self, actors: list[Any]) -> NoReturn:
        """Loading may take any time, but a worker that no longer answers is frozen."""
        seconds: float = _CREATION_SECONDS
        with suppress(TimeoutError):
            while True:
                # If cancelled, `wait_for` would leave the pings' outcome unread, and log that.
                async with asyncio.timeout(seconds):
                    await asyncio.gather(*(actor.__ray_ready__.remote() for actor in actors))
                seconds = _LOADING_HEARTBEATS * self._config.heartbeat_seconds
                await asyncio.sleep(1)
        raise WorkerLost(f"A worker did not answer for {seconds:g} s while it started.")

    def _peers(self, replica: _RayReplica) -> list[End]:
        """The loaded replicas of the stages just before and just after this replica's."""
        role = replica.demand.role
        return [
            (other.worker, other.agents)
            for other in self._state.replicas
            if other.worker
            and (role + other.demand.role in "EPD" or other.demand.role + role in "EPD")
        ]
