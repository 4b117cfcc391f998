"""Events from a worker on the gateway's own host, through a Unix socket.

Each item of a Ray stream costs some 4 ms of CPU in a dozen threads. On shared cores they interrupt
the step that follows, and decode loses a quarter of its speed.
"""

import asyncio
import pickle
import socket
import struct
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress

from epd.protocol.messages import Event

_LENGTH = struct.Struct("<Q")


async def offer(invite: Callable[[str], Awaitable[bool]]) -> socket.socket | None:
    """The gateway's end, if the worker that `invite` gives a path to can `connect` to it.

    What arrives is unpickled, so the path is in a folder that only this user can enter.
    """
    with (
        suppress(OSError),  # TMPDIR may be too long for a socket's address
        tempfile.TemporaryDirectory(prefix="epd-") as folder,
        socket.create_server(path := f"{folder}/events", family=socket.AF_UNIX) as listener,
    ):
        listener.setblocking(False)
        if await invite(path):
            return listener.accept()[0]
    return None


def connect(path: str) -> socket.socket | None:
    """The worker's end, or None on another host."""
    end = socket.socket(socket.AF_UNIX)
    try:
        end.connect(path)
    except OSError:
        end.close()
        return None
    return end


def send(end: socket.socket, events: list[Event]) -> None:
    data = pickle.dumps(events, pickle.HIGHEST_PROTOCOL)
    with suppress(OSError):  # the gateway has done with this worker
        end.sendall(_LENGTH.pack(len(data)) + data)


async def receive(end: socket.socket) -> AsyncIterator[list[Event]]:
    """Until the worker closes its end, or dies."""
    reader, writer = await asyncio.open_unix_connection(sock=end)
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            [length] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))
