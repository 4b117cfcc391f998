"""The process that holds an embedded Ray. `runtime.py` runs this file as a script.

Ray reads its network settings when it is imported, and starts its processes in its caller's process
group. In a process of its own it gets our settings, and no signal that was meant for epd.
"""

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil
import ray
from ray._private import node

_REGISTER_SECONDS = 30  # after which Ray's own wait takes over, and reports the failure


class _LoneNode(node.Node):
    """A node that starts sooner, in ways for which `ray.init` has no argument."""

    def start_monitor(self) -> None:
        """As with `ray start --no-monitor`. The monitor is the autoscaler. No node will join."""

    def start_ray_processes(self) -> None:
        # Any free port. If another Ray on this host had the usual one, the agent would try it for
        # over three seconds.
        self._ray_params.dashboard_agent_listen_port = 0
        super().start_ray_processes()  # type: ignore[no-untyped-call]
        # Wait here for the node to register, since Ray would look only once a second.
        gcs = self.get_gcs_client()  # type: ignore[no-untyped-call]
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not gcs.get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)


def _start(dashboard: bool) -> dict[str, str | None]:
    if not dashboard:  # which shows the monitor's reports
        node.Node = _LoneNode  # type: ignore[misc]
    # Told to have no dashboard, Ray still starts its process, which then asks the cloud providers'
    # metadata addresses who hosts it. But Ray goes on without that process if its port is taken.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        context = ray.init(
            "local",
            include_dashboard=dashboard,
            dashboard_port=None if dashboard else taken.getsockname()[1],
            log_to_driver=False,
            logging_level=logging.CRITICAL,
        )
    return {"address": ray.get_runtime_context().gcs_address, "dashboard": context.dashboard_url}


def _end_with(command: socket.socket) -> None:
    """Once the command hangs up or dies, kill all that Ray has started, and this process."""
    with suppress(OSError):
        command.recv(1)
    # Ray's agents and workers have process groups of their own, and would outlive their parent.
    family: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - family:
        family |= found
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # or it could start another, unseen
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    os.killpg(0, signal.SIGKILL)


def main(descriptor: str, dashboard: str) -> None:
    command = socket.socket(fileno=int(descriptor))
    if not command.recv(1):  # the word to start
        return
    ending = threading.Thread(target=_end_with, args=[command])
    ending.start()
    try:
        report = _start(dashboard == "True")
    except Exception as error:
        report = {"error": str(error)}
    with suppress(OSError):
        command.sendall(json.dumps(report).encode() + b"\n")
    ending.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
