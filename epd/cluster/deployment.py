"""Put a deployment together from a config: the model, Ray, the router and the launcher."""

import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from dataclasses import dataclass

from epd.cluster.cards import smallest_card
from epd.cluster.gpu_defaults import with_gpu_defaults
from epd.cluster.launcher import RayLauncher
from epd.cluster.nodes import wait_for_nodes
from epd.cluster.process import use_interface
from epd.cluster.reservations import cluster_gpus
from epd.cluster.runtime import WorkerEnvironment, ray_runtime
from epd.config import Config
from epd.control.adapters import sources_of
from epd.control.controller import Controller
from epd.control.launcher import Launcher
from epd.control.link import ControlLink
from epd.errors import ConfigError
from epd.frontend.planner import Planner
from epd.models.adapter import read_adapter
from epd.models.hub import open_model, pinned
from epd.models.quantization.checks import check_flag
from epd.router.adapters import ServedAdapter
from epd.router.pixels import PixelSource
from epd.router.router import Router

logger = logging.getLogger(__name__)


class DeploymentSpec:
    """A config and its model. Whatever is wrong with either is found here, before Ray starts."""

    def __init__(self, config: Config) -> None:
        self.family = open_model(config)
        self._asked = pinned(config, self.family.checkpoint)
        self.config = config = self.config_for(gpus=0)
        check_flag(config.model, self.family.quantization, config.quantization)
        decoder = self.family.decoder
        for size in (config.tensor_parallel_size, *map(config.ranks, config.roles)):
            self.family.check_ranks(size)
        for role in config.roles.keys() - config.replicas.keys():
            logger.info("%s has no %s: its settings wait for `epd scale`.", config.topology, role)
        self.context = config.max_model_len or decoder.context
        if self.context > decoder.context:
            raise ConfigError(
                f"max_model_len is {self.context:,}, above the model's own {decoder.context:,}."
            )
        self.planner = Planner(self.family, config)
        self.adapters = {
            name: ServedAdapter(path, read_adapter(path, self.family, config.max_lora_rank))
            for name, path in config.lora_modules.items()
        }

    def config_for(self, gpus: int) -> Config:
        """What every process gets. The default topology depends on the cluster's GPUs."""
        return with_gpu_defaults(self._asked, self.family, gpus, smallest_card)

    def wait_for_nodes(self) -> None:
        """For the workers of the topology that was asked for, or else of the usual default."""
        wait_for_nodes(self._asked.with_topology(self.family.has_tower, gpus=1))


@dataclass(frozen=True, slots=True)
class Deployment:
    """A gateway's router and the controller in one process, for a program that serves itself."""

    config: Config
    router: Router
    launcher: Launcher
    adapters: Mapping[str, ServedAdapter]  # those of `lora_modules`

    @asynccontextmanager
    async def running(self) -> AsyncIterator[ControlLink]:
        """Start the workers. Use this once, in the event loop that will serve."""
        sources = sources_of(self.adapters)
        controller = Controller(self.config, self.router.context, sources, self.launcher, {})
        try:
            with closing(ControlLink(controller, self.router)) as link:
                await link.join(self.adapters)
                yield link
        finally:
            await controller.close()


@contextmanager
def ray_for(spec: DeploymentSpec) -> Iterator[tuple[Config, WorkerEnvironment]]:
    """Start or join Ray. Yields the config as it suits that cluster."""
    config = spec.config
    logger.info("Starting %s.", config.model)
    with ray_runtime(config.address, config.ray_dashboard) as worker_environment:
        spec.wait_for_nodes()
        config = spec.config_for(cluster_gpus())
        if config.tensor_parallel_size > 1 and config.topology != spec.config.topology:
            logger.info("The cluster has too few GPUs for that, so %s starts.", config.topology)
        yield config, worker_environment


def open_pixels(spec: DeploymentSpec) -> PixelSource:
    use_interface(spec.config.network_interface)
    return PixelSource(spec.planner.items, spec.config)


@contextmanager
def open_router(
    spec: DeploymentSpec,
    config: Config,
    worker_environment: WorkerEnvironment = nullcontext,
) -> Iterator[Router]:
    with worker_environment():
        pixels = open_pixels(spec)
    with closing(pixels):
        yield Router(spec.planner, pixels, spec.context, config)


@contextmanager
def deploy(spec: DeploymentSpec) -> Iterator[Deployment]:
    spec.planner.warm_up()
    with (
        ray_for(spec) as (config, worker_environment),
        open_router(spec, config, worker_environment) as router,
        closing(RayLauncher(config)) as launcher,
    ):
        yield Deployment(config, router, launcher, spec.adapters)
