"""The thin Ray actor around one rank. The gateway imports this, so torch is imported late."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from epd.cluster import pipe
from epd.cluster.cards import mps_runs
from epd.cluster.placement import ResourceDemand
from epd.cluster.process import keep_freed_memory, show_gpus, tune_process, use_interface
from epd.config import Config
from epd.imports import importing
from epd.logs import configure_server_logging
from epd.protocol.messages import Capacity, Command, Counts, Event, Hint, Load
from epd.router.workers import RankInfo
from epd.transfer.bandwidth import BandwidthProbe, Detour, LinkSpeed
from epd.worker.gateways import EventStream

if TYPE_CHECKING:
    import torch

    from epd.worker.follower import Follower
    from epd.worker.loop import Worker

logger = logging.getLogger(__name__)

# Each gateway's event stream occupies a thread, so the streams have a thread pool of their own.
EVENT_THREADS = "events"
_WITHOUT_MPS = (
    "%s shares its GPU, and NVIDIA's MPS does not run there. The stages then take turns, so decode "
    "pauses whenever another computes. Start `nvidia-cuda-mps-control -d` before epd to have them "
    "run at the same time."
)


@dataclass(frozen=True, slots=True)
class Started:
    info: RankInfo
    capacity: Capacity | None  # from rank 0
    agents: dict[str, bytes]  # from rank 0: the NIXL metadata of all ranks


def _session_folder() -> Path:
    """A folder that this node's workers share, and those of another cluster do not."""
    context = ray.get_runtime_context()
    if hasattr(context, "get_temp_dir") and hasattr(context, "get_session_name"):
        return Path(context.get_temp_dir()) / context.get_session_name()
    # Ray 2.52 has neither method. The raylet's socket lies within the session's folder.
    [node] = [node for node in ray.nodes() if node["NodeID"] == context.get_node_id()]
    return Path(node["RayletSocketName"]).parent


class RankActor:
    _worker: "Worker"  # on rank 0
    _rank: "Worker | Follower"
    _probe: BandwidthProbe | None
    _detours: dict[str, Detour]

    def __init__(self, worker_id: str, demand: ResourceDemand, index: int) -> None:
        tune_process()
        self._id, self._demand, self._index = worker_id, demand, index
        # By gateway, between the calls with which it connects.
        self._pipes: dict[str, socket.socket] = {}
        self._streams: dict[str, tuple[EventStream, ExitStack]] = {}

    @property
    def _device(self) -> "torch.device":
        import torch

        # The actor's own GPU is always cuda:0. Ray may grant a logical GPU that has no device.
        on_gpu = self._demand.num_gpus > 0 and torch.cuda.is_available()
        return torch.device("cuda", 0) if on_gpu else torch.device("cpu")

    def __repr__(self) -> str:  # Ray puts this before the worker's log lines
        return self._id + (f" rank {self._index}" if self._index else "")

    def log_as_server(self, config: Config) -> None:
        configure_server_logging(config, repr(self))

    def gpu_ids(self) -> list[str]:
        return list(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))

    def show_gpus(self, replica: Sequence[str]) -> None:
        """Set CUDA_VISIBLE_DEVICES. Call this before any method that starts CUDA."""
        show_gpus(self.gpu_ids(), replica)

    def import_stages(self) -> None:
        """This takes seconds, which need not wait for another worker to choose the dtype."""
        with importing():
            import_module("epd.worker.assembly")
            import_module("epd.models.hub")

    def fastest_dtype(self) -> str:
        from epd.kernels.select import fastest_dtype

        return fastest_dtype(self._device)

    def start(self, config: Config, dtype: str, replica: str) -> Started:
        import torch

        from epd.cluster.group import Group
        from epd.models.hub import open_model
        from epd.worker.assembly import assemble, assemble_follower
        from epd.worker.cores import CoreShare, usable_cores
        from epd.worker.gpu import Gpu
        from epd.worker.loop import Worker
        from epd.worker.rank_context import RankContext

        use_interface(config.network_interface)
        context, demand, family = ray.get_runtime_context(), self._demand, open_model(config)
        session = _session_folder()
        session.mkdir(parents=True, exist_ok=True)
        group = Group(session / f"epd-{replica}", self._index, demand.ranks, self._device)
        gpu = None
        if self._device.type == "cuda":
            gpu = Gpu(self._device, demand.num_gpus, demand.ranks)
            gpu.confine()
            if demand.shares_a_gpu and "D" in demand.role and not mps_runs():
                logger.warning(_WITHOUT_MPS, self._id)
        elif demand.num_gpus:
            logger.warning(
                "%s was given a GPU, but torch %s can use none, so it runs on the CPU. It needs a "
                "CUDA build of torch, and a driver that is new enough for that.",
                self._id,
                torch.__version__,
            )
        rank_context = RankContext(
            self._id, demand.role, self._device, getattr(torch, dtype), gpu, group
        )
        capacity, agents = None, {}
        if group.rank:
            self._rank = follower = assemble_follower(family, config, rank_context)
            self._probe, self._detours = follower.probe, follower.detours
        else:
            pipeline, capacity = assemble(family, config, rank_context)
            most = config.role(demand.role).num_cpus
            decodes = "D" in demand.role and not gpu
            cores = CoreShare(session / "epd-cores", usable_cores(), group.size, most, decodes)
            self._rank = self._worker = Worker(pipeline, cores, config.hang_seconds)
            agents, self._probe = pipeline.transfers.agents, pipeline.transfers.probe
            self._detours = pipeline.transfers.detours
        family.checkpoint.forget_tokenizer()
        keep_freed_memory()
        place = context.get_node_id(), os.getpid(), group.rank, group.size, str(self._device)
        return Started(RankInfo(*place, tuple(self.gpu_ids())), capacity, agents)

    def link(self, joined: Mapping[str, bytes], departed: Sequence[str]) -> None:
        """Update the NIXL peers. An empty update is the ping, since a stuck rank holds its lock."""
        self._rank.link(joined, departed)

    def links_from(self, peers: Sequence[str], seconds: float) -> list[LinkSpeed]:
        return self._probe.links_from(peers, seconds) if self._probe else []

    def add_detour(self, peer: str, detour: Detour) -> None:
        self._detours[peer] = detour

    def submit(self, gateway: str, commands: list[Command | Hint]) -> None:
        self._worker.submit(gateway, commands)

    def open_pipe(self, gateway: str, path: str) -> bool:
        if end := pipe.connect(path):
            self._pipes[gateway] = end
        return end is not None

    def attach(self, gateway: str, agents: Mapping[str, bytes], piped: bool) -> None:
        """Keep the gateway's events from now on. If `piped`, they take the pipe that it opened."""
        sender, cleanup = None, ExitStack()
        if end := self._pipes.pop(gateway, None):
            cleanup.enter_context(end)
            if piped:
                cleanup.callback((sender := pipe.Sender(end)).flush)
        events = self._worker.attach(gateway, agents, sender.send if sender else None)
        self._streams[gateway] = events, cleanup

    def events(self, gateway: str) -> Iterator[list[Event | Hint]]:
        """The events that take no pipe. Raises at the end, so with a pipe it does only that."""
        events, cleanup = self._streams.pop(gateway)
        with cleanup:
            yield from events

    def dismiss(self, gateway: str) -> None:
        self._worker.dismiss(gateway)

    def load(self) -> Load:
        return self._worker.load()

    def counts(self) -> Counts:
        return self._worker.counts()
