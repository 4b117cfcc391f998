"""The router's `WorkerClient`, over a replica's Ray actors."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError

from epd.cluster import pipe
from epd.errors import WorkerLost, first_line
from epd.protocol.messages import Command, Counts, Event, Load
from epd.router.workers import WorkerInfo
from epd.transfer.bandwidth import LinkSpeed


class RemoteWorker:
    def __init__(self, actors: Sequence[Any], info: WorkerInfo) -> None:
        self.info = info
        self.sent = self.taken = 0
        self._lost: WorkerLost | None = None
        self._actors = actors
        self._leader = actors[0]
        self._outbox: list[Command] = []
        self._sending = asyncio.Lock()
        self._flushes: set[asyncio.Task[None]] = set()

    def send(self, command: Command) -> None:
        if not self._outbox:
            self._flushes.add(task := asyncio.create_task(self._flush()))
            task.add_done_callback(self._flushes.discard)
        self._outbox.append(command)
        self.sent += 1

    async def events(self) -> AsyncIterator[list[Event]]:
        with _as_lost():
            end = await pipe.offer(self._leader.open_pipe.remote)
            stream = self._leader.events.remote(piped=end is not None)
            if end:
                async for events in pipe.receive(end):
                    yield events
            async for ready in stream:
                yield await ready
        raise WorkerLost("its events ended")

    async def load(self) -> Load:
        if self._flushes:
            await asyncio.wait(self._flushes)
        with _as_lost():
            load: Load = await self._leader.load.remote()
        return load

    async def counts(self) -> Counts:
        with _as_lost():
            counts: Counts = await self._leader.counts.remote()
        return counts

    async def ping(self) -> None:
        if self._lost:  # after missing commands it stays lost, even if it answers again
            raise self._lost
        await self.link({}, ())

    async def link(self, joined: Mapping[str, bytes], departed: Sequence[str]) -> None:
        with _as_lost():
            await asyncio.gather(*(actor.link.remote(joined, departed) for actor in self._actors))

    async def links_from(self, peers: Sequence[str], seconds: float) -> list[LinkSpeed]:
        with _as_lost():
            ranks = [actor.links_from.remote(peers, seconds) for actor in self._actors]
            return [link for links in await asyncio.gather(*ranks) for link in links]

    async def _flush(self) -> None:
        # Ray keeps no order among a threaded actor's calls, so only one call is in flight.
        # Commands that are sent meanwhile go in the next call.
        async with self._sending:
            commands, self._outbox, sent = self._outbox, [], self.sent
            try:
                with _as_lost():
                    await self._leader.submit.remote(commands)
                self.taken = sent
            except WorkerLost as error:
                self._lost = error


@contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise WorkerLost(first_line(getattr(error, "cause", None) or error)) from error
