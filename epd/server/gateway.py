"""A gateway's process, which `GatewayProcesses` starts with a socket to listen on and a pipe."""

import asyncio
import logging
import signal
import socket
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import uvloop

from epd.cluster.controller_actor import RemoteController
from epd.cluster.deployment import DeploymentSpec, open_pixels
from epd.cluster.runtime import joined_as_gateway
from epd.control.link import ControlLink
from epd.errors import EpdError
from epd.logs import configure_server_logging
from epd.router.router import Router
from epd.sandbox.processes import ROOT
from epd.server.http_server import Server
from epd.server.processes import STOPPED, Assignment, Preparation

_HEARTBEAT_SECONDS = 1


def main() -> None:
    parent, listener = Connection(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    ROOT.start("epd.frontend.prompt_jobs", "epd.server.body_parser")  # while Ray starts
    with suppress(EOFError, ConnectionError, KeyboardInterrupt, asyncio.CancelledError):
        preparation: Preparation = parent.recv()
        try:
            _run(preparation, parent, listener)
        except EpdError as error:
            parent.send(error)
        else:
            parent.send(STOPPED)


def _run(preparation: Preparation, parent: Connection, listener: socket.socket) -> None:
    logging.disable()  # the command has already said what there is to say about the model
    spec = DeploymentSpec(preparation.config)
    logging.disable(logging.NOTSET)
    configure_server_logging(preparation.config, preparation.id)
    spec.planner.warm_up()

    async def serve() -> None:
        with closing(ControlLink(controller, router, preparation.id)) as link:
            await _serve(link, spec, parent, listener)
        await link.leave()

    with closing(open_pixels(spec)) as pixels:
        assignment: Assignment = parent.recv()
        router = Router(spec.planner, pixels, spec.context, assignment.config, preparation.key)
        with joined_as_gateway(assignment.ray_address):
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's handler
            controller = RemoteController(assignment.controller, assignment.config).typed()
            uvloop.run(serve())


async def _serve(
    link: ControlLink, spec: DeploymentSpec, parent: Connection, listener: socket.socket
) -> None:
    """The parent sends a message to have the gateway drain, and closes the pipe to stop it."""
    loop, joining = asyncio.get_running_loop(), asyncio.create_task(link.join(spec.adapters))

    def hear() -> None:
        try:
            parent.recv()
            server.stop(drain=True)
        except (EOFError, ConnectionError):
            loop.remove_reader(parent.fileno())
            server.stop(drain=False)
        joining.cancel()

    def beat() -> None:
        with suppress(ConnectionError):
            parent.send(None)
            loop.call_later(_HEARTBEAT_SECONDS, beat)

    server = Server(link, link.router.config, listener, on_ready=beat)
    loop.add_reader(parent.fileno(), hear)
    await joining
    await server.run_until_stopped()
