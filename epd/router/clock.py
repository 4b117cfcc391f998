"""How far a worker's clock is from the gateway's, so that their spans line up."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from epd.errors import WorkerLost
from epd.router.workers import WorkerClient

_FIRST_READINGS = 3  # a worker's first call is slow, and so says little
_KEPT_READINGS = 12  # few enough that clocks do not drift apart meanwhile
_READING_SECONDS = 5.0


class Clock:
    """A worker reads its clock between our question and its answer, which bounds the offset."""

    def __init__(self) -> None:
        self.offset = 0.0  # seconds that the worker is ahead
        self._bounds: deque[tuple[float, float]] = deque(maxlen=_KEPT_READINGS)

    def note(self, asked: float, reading: float, answered: float) -> None:
        least, most = reading - answered, reading - asked
        if any(low > most or high < least for low, high in self._bounds):
            self._bounds.clear()  # one of the clocks was set
        self._bounds.append((least, most))
        least, most = max(low for low, _ in self._bounds), min(high for _, high in self._bounds)
        # Clocks that may be equal mostly are: they are one host's, or well synchronised.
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
