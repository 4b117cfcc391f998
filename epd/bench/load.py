"""When to send each request: as soon as an earlier one ends, or at random times."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from random import Random
from typing import Annotated

from pydantic import Field

from epd.bench.client import Result
from epd.bench.records import Record
from epd.bench.workloads import SampleRequest

Send = Callable[[SampleRequest], Awaitable[Result]]


class Load(Record):
    """Either a rate of arrivals or, if that is None, a concurrency."""

    concurrency: Annotated[int, Field(gt=0)] | None = None
    rate: Annotated[float, Field(gt=0)] | None = None  # requests a second

    def __str__(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency or 1} at once"

    async def drive(
        self, send: Send, requests: Sequence[SampleRequest], seed: int | str
    ) -> list[Result]:
        if self.rate:
            return await at_rate(send, requests, self.rate, seed)
        return await at_concurrency(send, requests, self.concurrency or 1)


async def at_concurrency(
    send: Send, requests: Sequence[SampleRequest], concurrency: int
) -> list[Result]:
    """Keep `concurrency` requests in flight. The results are in the requests' order."""
    room = asyncio.Semaphore(concurrency)

    async def in_turn(request: SampleRequest) -> Result:
        async with room:
            return await send(request)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(in_turn(request)) for request in requests]
    return [task.result() for task in tasks]


async def at_rate(
    send: Send, requests: Sequence[SampleRequest], rate: float, seed: int | str
) -> list[Result]:
    """Send each request at its time, however many are in flight. Results keep their order."""
    clock = asyncio.get_running_loop().time
    times, start = arrivals(len(requests), rate, seed), clock()

    async def on_time(request: SampleRequest, at: float) -> Result:
        await asyncio.sleep(start + at - clock())
        return await send(request)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(on_time(*pair)) for pair in zip(requests, times, strict=True)]
    return [task.result() for task in tasks]


def arrivals(count: int, rate: float, seed: int | str) -> list[float]:
    """Poisson arrivals from 0, scaled so that a short run too has exactly this mean rate."""
    if count < 2:
        return [0.0] * count
    random = Random(f"{seed} arrivals")
    times = list(accumulate((random.expovariate(1) for _ in range(count - 1)), initial=0.0))
    return [time / times[-1] * (count - 1) / rate for time in times]
