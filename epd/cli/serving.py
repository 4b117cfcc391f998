"""What the process of `epd serve` does: it holds the port and Ray, and serves nothing itself."""

import asyncio
import socket
from contextlib import closing, suppress
from functools import partial

from epd.cli.greeting import greeting, stage_greeting
from epd.cli.server_log import ServerLog
from epd.cluster.environment import gateway_environment
from epd.config import Config
from epd.errors import Unavailable
from epd.imports import importing
from epd.server.listener import bind, tls_options, url_of
from epd.server.processes import Assignment, GatewayProcesses


def run_server(config: Config) -> None:
    config.check_api_key()
    log = ServerLog(config)
    with log.collecting():
        tls_options(config)  # a bad certificate is found before the model loads
        environment = gateway_environment(config.address)
        with (
            suppress(KeyboardInterrupt),
            bind(config.host, config.port) as listener,
            closing(GatewayProcesses(config.gateways, listener, environment, log.pipe)) as gateways,
        ):
            with importing():  # only now, so that the gateways start meanwhile
                from epd.cluster.runtime import ray_starting

            with ray_starting(config.address, config.ray_dashboard):
                _run(config, log, listener, gateways)


def _run(
    config: Config, log: ServerLog, listener: socket.socket, gateways: GatewayProcesses
) -> None:
    with importing():  # only now, so that Ray's process starts meanwhile
        from epd.cluster.controller_actor import RemoteController, controller_actor
        from epd.cluster.deployment import DeploymentSpec, ray_for
        from epd.cluster.runtime import cluster_address, own_address
        from epd.control.adapters import sources_of
        from epd.control.controller import silence_seconds

    with log.showing_progress():
        spec = DeploymentSpec(config)
    gateways.prepare(spec.config)
    with (
        ray_for(spec) as (config, _),
        controller_actor(config, spec.context, sources_of(spec.adapters)) as name,
        closing(gateways),  # before the controller and Ray
    ):
        url = url_of(listener, config, own_address())
        text = greeting(url, config.api_key is not None, text_only=not spec.family.has_tower)
        if set("".join(config.replicas)) != set("EPD" if spec.family.has_tower else "PD"):
            text = stage_greeting(url, config.topology)
        del spec  # each gateway has its own tokenizer and adapters

        def release(gateway: str) -> None:
            with suppress(Unavailable):  # its replacement will notice the gateway's silence
                asyncio.run(RemoteController(name, config).typed().leave(gateway))

        assignment = Assignment(config, cluster_address(), name)
        gateways.run(assignment, silence_seconds(config), partial(log.greet, text), release)
