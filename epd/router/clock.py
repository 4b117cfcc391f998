"""How far a worker's clock is from the gateway's, so that their spans line up."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from epd.errors import WorkerLost
from epd.router.workers import WorkerClient

_FIRST_READINGS = 3  # a worker's first call is slow, so it bounds the offset only loosely
_KEPT_READINGS = 12  # a minute of readings, in which clocks hardly drift
_READING_SECONDS = 5.0


class Clock:
    """A worker reads its clock between a call and its reply, which bounds the offset."""

    def __init__(self) -> None:
        self.offset = 0.0  # seconds that the worker is ahead
        self._bounds: deque[tuple[float, float]] = deque(maxlen=_KEPT_READINGS)

    def note(self, asked: float, reading: float, answered: float) -> None:
        least, most = reading - answered, reading - asked
        if any(low > most or high < least for low, high in self._bounds):
            self._bounds.clear()  # the readings contradict each other, so a clock was changed
        self._bounds.append((least, most))
        least, most = max(low for low, _ in self._bounds), min(high for _, high in self._bounds)
        # If the bounds allow 0, assume 0: the clocks are usually one host's, or synchronised.
        self.offset = 0.0 if least <= 0 <= most else (least + most) / 2

    async def set(self, worker: WorkerClient) -> None:
        for _ in range(_FIRST_READINGS):
            await self._read(worker)

    async def follow(self, worker: WorkerClient) -> None:
        with suppress(WorkerLost):
            while True:
                await asyncio.sleep(_READING_SECONDS)
                await self._read(worker)

    async def _read(self, worker: WorkerClient) -> None:
        asked = time.time()
        counts = await worker.counts()
        self.note(asked, counts.taken_at, time.time())
