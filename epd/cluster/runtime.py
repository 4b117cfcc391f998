"""Join a Ray cluster, or embed one that keeps to this machine."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import ray

from epd.cluster.environment import LOCAL_ONLY, named_cluster
from epd.errors import ConfigError, Unavailable

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5

# Ray's metrics and task events take time from decode, and only its dashboard would show them.
_UNWATCHED = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
# The raylet often calls its own object store just before that listens, and by default then sleeps
# for a second. These attempts last as long in all as the default's ten.
_PROMPT_RETRIES = {
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
}


class _Head:
    """The embedded Ray. Its process imports Ray in the background, and `join` starts it."""

    def __init__(self, dashboard: bool) -> None:
        self._dashboard = dashboard
        self._has_started = False
        self._socket, theirs = socket.socketpair()
        # At Ray's default niceness of 15, any other busy program would starve the workers.
        defaults = {"RAY_worker_niceness": "0"} | _PROMPT_RETRIES
        # Ray 2.59 and 2.60 would demand a token, and yet send none from a process that joins.
        if ray.__version__.startswith(("2.59.", "2.60.")):
            defaults["RAY_AUTH_MODE"] = "disabled"
        script = Path(__file__).with_name("head.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), str(dashboard)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=defaults | os.environ | _embedded_variables(dashboard),
                start_new_session=True,  # a signal to our group must not end Ray before the drain
            )

    def join(self) -> None:
        self._has_started = True
        report = {"error": "Its process died."}
        with suppress(OSError, ValueError), self._socket.makefile() as lines:
            self._socket.sendall(b"\n")
            report = json.loads(lines.readline())
        if "error" in report:
            hint = ' Its dashboard needs: pip install "ray[default]"' * self._dashboard
            raise Unavailable(f"The embedded Ray did not start. {report['error']}{hint}")
        # Ray replaces 127.0.0.1 by this machine's outer address, but not this spelling of it.
        address = report["address"].replace("127.0.0.1", "[::ffff:127.0.0.1]")
        with _environment(_embedded_variables(self._dashboard)):
            ray.init(address, logging_level=logging.ERROR)
        if self._dashboard:
            logger.info("Ray's dashboard is at http://%s", report["dashboard"])

    def close(self) -> None:
        family = []
        if not self._has_started:
            self._process.kill()
        elif self._process.poll() is None:
            family = psutil.Process(self._process.pid).children(recursive=True)
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of this process may have it open too
        self._process.wait()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)


@dataclass(slots=True)
class _Runtime:
    """A process has one Ray runtime. Deployments share it, and the last to end stops it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    stack: ExitStack = field(default_factory=ExitStack)
    users: int = 0
    head: _Head | None = None


_runtime = _Runtime()


WorkerEnvironment = Callable[[], AbstractContextManager[object]]


@contextmanager
def ray_starting(address: str | None, dashboard: bool) -> Iterator[None]:
    """If Ray is to be embedded, its process gets ready while the block prepares the rest."""
    try:
        with _runtime.lock:
            _runtime.users += 1
            if not (named_cluster(address) or _runtime.head or ray.is_initialized()):
                _runtime.head = _runtime.stack.enter_context(closing(_Head(dashboard)))
        yield
    finally:
        with _runtime.lock:
            _runtime.users -= 1
            if not _runtime.users:
                _runtime.head = None
                _runtime.stack.close()


@contextmanager
def ray_runtime(address: str | None, dashboard: bool) -> Iterator[WorkerEnvironment]:
    """Start or join Ray, unless the program has done so.

    Yields a context manager within which this process has the network settings of the workers.
    """
    with ray_starting(address, dashboard):
        with _runtime.lock:
            if not ray.is_initialized():
                _runtime.stack.callback(ray.shutdown)
                if _runtime.head:
                    _runtime.head.join()
                else:
                    _join(named_cluster(address))
        yield partial(_environment, LOCAL_ONLY if _runtime.head else {})


def is_embedded() -> bool:
    return _runtime.head is not None


def _embedded_variables(dashboard: bool) -> dict[str, str]:
    return LOCAL_ONLY | ({} if dashboard else _UNWATCHED)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _join(address: str) -> None:
    try:
        url = urlsplit(f"//{address}")
        if "://" not in address and url.port:  # Ray itself would keep trying for many minutes
            socket.create_connection((url.hostname, url.port), timeout=5).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(
            f"No Ray cluster could be joined at {address} ({error}). Check the address, or leave "
            "it out to embed one."
        ) from error


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the block. Whatever else the block changes is undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def cluster_address() -> str:
    return str(ray.get_runtime_context().gcs_address)


@contextmanager
def joined_as_gateway(address: str) -> Iterator[None]:
    """The workers' output goes to the command's own process, and not here."""
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield
    finally:
        # The controller may still answer an abandoned poll. Ray cannot unpickle the workers'
        # handles in it while it shuts down, and would log a traceback.
        logging.getLogger("ray").setLevel(logging.CRITICAL)
        ray.shutdown()


def own_address() -> str:
    """The address at which the cluster's other nodes reach this node."""
    return str(ray.util.get_node_ip_address())
