"""The program of every sandbox process: call the functions that arrive on standard input.

    gateway ── root ── a fork server for each kind of state ── the processes that run jobs

The root is the only one that starts Python afresh, and it imports the modules for all. A fork
server builds its state. Neither of the two ever sees a user's input.
"""

import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

from epd.errors import EpdError, RequestError, first_line
from epd.imports import importing
from epd.sandbox.files import SharedFile
from epd.sandbox.limits import Lane, Limits
from epd.sandbox.packets import Packet

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_KEPT_BYTES = 256 << 20  # a process that a job leaves larger by so much is replaced

_state: object = None
_resident_at_fork = 0


class Outcome(NamedTuple):
    value: Any = None
    error: EpdError | None = None
    exhausted: Literal["memory", "stack"] | None = None
    is_bloated: bool = False

    def result(self, lane: Lane, limits: Limits) -> Any:
        if self.exhausted:
            raise lane.too_large(limits) if self.exhausted == "memory" else lane.too_deep()
        if self.error:
            raise self.error
        return self.value


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the root's children
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump is slow, and holds prompts
    with importing():
        for module in sys.argv[1:]:
            import_module(module)
    channel = socket.socket(fileno=0)
    with suppress(EOFError, ConnectionError):
        while True:
            _reply_to(Packet.receive(channel)).send(channel)
    os._exit(0)


def fork(channel: SharedFile, module: str) -> int:
    """The child goes on with `channel` as its standard input, and so returns 0 through that."""
    global _resident_at_fork
    import_module(module)
    gc.freeze()  # a collection in the child would write to every page that it shares
    parent = os.getpid()
    if pid := os.fork():
        return pid
    os.dup2(channel.descriptor, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the line above
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _resident_at_fork = _memory().resident
    return 0


def set_up(folder: Path, build: Callable[[], object]) -> None:
    global _state
    os.chdir(folder)
    _state = build()


def confine(memory_bytes: int) -> None:
    """Allow so much more private memory. If the host runs out first, this process is to go."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _memory().data + memory_bytes
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with suppress(OSError):  # some containers forbid it
        Path("/proc/self/oom_score_adj").write_text("1000")


def work(function: Callable[..., object], *arguments: object) -> object:
    return function(_state, *arguments)


def end(pid: int) -> int:
    """Kill a child, and return its exit code: that of its own death, if it was dead."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _reply_to(packet: Packet) -> Packet:
    try:
        value = _call(packet)
        return Packet.of(Outcome(value, is_bloated=_is_bloated()), packet.files)
    except BaseException as error:
        return Packet.of(_failure(error)._replace(is_bloated=_is_bloated()))


def _call(packet: Packet) -> object:
    try:
        function, *arguments = packet.value()
    except (AttributeError, ImportError) as error:  # such as a class of the user's own script
        raise RequestError(f"The request must hold only plain data ({error}).") from None
    return function(*arguments)


def _failure(error: BaseException) -> Outcome:
    cause: BaseException | None = error
    while cause:  # the job may have wrapped it in an error of its own
        if isinstance(cause, MemoryError | RecursionError):
            return Outcome(exhausted="memory" if isinstance(cause, MemoryError) else "stack")
        cause = cause.__context__
    if isinstance(error, EpdError):
        return Outcome(error=error)
    name = type(error).__name__
    if not isinstance(error, Exception):  # how a panic in a Rust library arrives
        return Outcome(error=RequestError(f"The input caused a {name}: {first_line(error):.200}"))
    # The log leaves out the error's message, which could quote a prompt.
    logger.error("%s\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return Outcome(error=EpdError(f"The server failed with {name}. See its log."))


class _Memory(NamedTuple):
    resident: int  # bytes that no file backs
    data: int  # bytes that count towards RLIMIT_DATA


def _memory() -> _Memory:
    with open("/proc/self/statm", "rb", buffering=0) as file:  # noqa: PTH123
        _, resident, shared, _, _, data, _ = map(int, file.read(256).split())
    return _Memory((resident - shared) * resource.getpagesize(), data * resource.getpagesize())


def _is_bloated() -> bool:
    """The peak is checked first, since reading /proc would add to every short request's TTFT."""
    limit = _resident_at_fork + _KEPT_BYTES
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return peak > limit and _memory().resident > limit
