"""The gateways' processes: start them on one socket, replace those that end, and stop them."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Pipe, wait
from types import FrameType
from typing import TextIO

from epd.config import Config
from epd.errors import EpdError, Unavailable

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 2  # before another try, if a replacement could not start
_EXIT_SECONDS = 8  # for a gateway that has drained to close its connections
_MAIN = """from epd.imports import importing
with importing(): from epd.server.gateway import main
main()"""
STOPPED = "stopped"  # the last message of a gateway that has stopped in order


@dataclass(frozen=True, slots=True)
class Preparation:
    """A gateway's first message, with which it does all that needs no Ray while Ray starts."""

    config: Config
    id: str
    key: str


@dataclass(frozen=True, slots=True)
class Assignment:
    """A gateway's second message."""

    config: Config  # as it suits the cluster
    ray_address: str
    controller: str  # the name of the controller's actor


class _Gateway:
    """It sends None once a second from when it serves, and at its end STOPPED or an EpdError."""

    def __init__(
        self, name: str, listener: socket.socket, environment: Mapping[str, str], log: TextIO
    ) -> None:
        self.id, self.key = name, uuid.uuid4().hex[:8]
        self.is_ready = False
        self.has_stopped = False
        self.silent_seconds = 0.0
        self.error: EpdError | None = None
        self.pipe, theirs = Pipe()
        descriptors = theirs.fileno(), listener.fileno()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a terminal's Ctrl-C reaches only the command
            )

    def prepare(self, config: Config) -> None:
        self.send(Preparation(config, self.id, self.key))

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.pipe.send(message)

    def hear(self) -> bool:
        """Take a message. Returns False if the gateway has ended instead."""
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)  # or our own SIGKILL would hide its status
            return False
        if message == STOPPED:
            self.has_stopped = True
            return False
        self.error = message
        self.is_ready, self.silent_seconds = self.is_ready or not self.error, 0
        return True

    def end(self, seconds: float) -> int:
        """Closing the pipe tells it to stop. It is killed after `seconds`."""
        self.pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds if self.is_ready else 0)
        self.process.kill()
        return self.process.wait()


class GatewayProcesses:
    """This process keeps the socket open, so connections wait while a lone gateway is replaced."""

    def __init__(
        self, count: int, listener: socket.socket, environment: Mapping[str, str], log: TextIO
    ) -> None:
        self._listener = listener
        self._start = partial(_Gateway, listener=listener, environment=environment, log=log)
        self._gateways = [self._start(f"G{n}") for n in range(count)]
        self._signals: list[int] = []
        self._is_running = False
        self._catch_signals()

    def close(self) -> None:
        for gateway in self._gateways:
            gateway.pipe.close()
        while self._gateways:
            self._gateways.pop().end(_EXIT_SECONDS)

    def prepare(self, config: Config) -> None:
        """Call this before `run`, as soon as the model is known to be sound."""
        for gateway in self._gateways:
            gateway.prepare(config)

    def run(
        self,
        assignment: Assignment,
        silence_seconds: float,
        on_ready: Callable[[], None],
        on_end: Callable[[str], None],
    ) -> None:
        """Until a signal. `on_end` gets the key of each gateway that ends before that.

        SIGTERM first lets open requests finish. SIGINT, or a second signal, does not.
        """
        self._is_running = True
        self._catch_signals()  # Ray has set a handler of its own
        for gateway in self._gateways:
            gateway.send(assignment)
        while not all(gateway.is_ready for gateway in self._gateways):
            if (ended := self._watch(silence_seconds)) and not self._signals:
                status = ended[0].end(0)
                raise ended[0].error or Unavailable(f"A gateway ended with status {status}.")
            if self._signals:
                return
        on_ready()
        while not self._signals:
            for gateway in self._watch(silence_seconds):
                on_end(gateway.key)
                self._replace(gateway, assignment)
        self._drain(assignment.config.drain_seconds + _EXIT_SECONDS)

    def _catch_signals(self) -> None:
        """Before `run`, the first also raises KeyboardInterrupt, which a library may swallow."""

        def note(number: int, frame: FrameType | None) -> None:
            self._signals.append(number)
            if not self._is_running and len(self._signals) == 1:
                raise KeyboardInterrupt

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, note)

    def _watch(self, silence_seconds: float) -> list[_Gateway]:
        """Wait for one tick. Returns the gateways that have ended, or are silent for too long."""
        start = time.monotonic()
        readable = wait([gateway.pipe for gateway in self._gateways], _TICK_SECONDS)
        waited = min(time.monotonic() - start, _TICK_SECONDS)  # if we were suspended, so were they
        for gateway in self._gateways:
            gateway.silent_seconds += waited * gateway.is_ready
        return [
            gateway
            for gateway in self._gateways
            if (gateway.pipe in readable and not gateway.hear())
            or gateway.silent_seconds > silence_seconds
        ]

    def _replace(self, old: _Gateway, assignment: Assignment) -> None:
        status = old.end(0)
        self._gateways.remove(old)
        if self._signals:  # a job's end signals all of its processes
            return
        if old.has_stopped:
            logger.info("Gateway %s has stopped in order, and is replaced.", old.id)
        else:
            cause = old.error or f"status {status}"
            logger.error("Gateway %s has ended, and is replaced: %s", old.id, cause)
        if not old.is_ready:
            time.sleep(_RETRY_SECONDS)
        self._gateways.append(new := self._start(old.id))
        new.prepare(assignment.config)
        new.send(assignment)

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._listener.close()
        if self._signals == [signal.SIGTERM]:
            for gateway in self._gateways:
                gateway.send("drain")
        while self._gateways and self._signals == [signal.SIGTERM] and time.monotonic() < deadline:
            for gateway in self._watch(seconds):
                gateway.end(_EXIT_SECONDS)
                self._gateways.remove(gateway)
