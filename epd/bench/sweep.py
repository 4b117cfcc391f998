"""One benchmark: warm a server up, then run a workload at each load in turn."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, Json
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from epd.bench.client import Client, Result
from epd.bench.load import Load
from epd.bench.records import Record
from epd.bench.report import Report, Run
from epd.bench.summary import Limits
from epd.bench.workloads import SampleRequest, Workload, make_requests
from epd.errors import Unavailable

_WARM_TOKENS = 8
_FEWEST_REQUESTS = 16
_WAVES = 4  # requests per unit of concurrency, so that the ramp-down at the end weighs little
_REDRAW_SECONDS = 0.5


class Sweep(Record):
    workload: Workload
    loads: Sequence[Load]
    limits: Limits = Limits()
    requests: Annotated[int, Field(gt=0)] | None = None  # at each load
    seed: Annotated[int, Field(ge=0, lt=2**53)]
    extra_body: Json[dict[str, Any]] | None = None

    async def run(self, client: Client) -> Report:
        await warm_up(client, self.workload, self.seed, self.extra_body)
        runs = [await self._at(client, load, number) for number, load in enumerate(self.loads)]
        return Report(
            url=client.url,
            model=client.model,
            workload=self.workload,
            seed=self.seed,
            extra_body=self.extra_body or {},
            limits=self.limits,
            runs=tuple(runs),
        )

    async def _at(self, client: Client, load: Load, number: int) -> Run:
        count = self.requests or max(_FEWEST_REQUESTS, _WAVES * (load.concurrency or 0))
        seed = f"{self.seed} run {number}"  # or this run would hit the last run's caches
        requests = make_requests(self.workload, count, seed, self.extra_body)
        console, drawn = Console(stderr=True), 0.0

        async def send(request: SampleRequest) -> Result:
            nonlocal drawn
            result = await client.send(request)
            if due := (now := time.monotonic()) > drawn + _REDRAW_SECONDS:
                drawn = now
            bar.update(task, advance=1, refresh=due)
            return result

        # No thread animates the bar, since it would take CPU time from the server.
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(
            *columns, console=console, auto_refresh=False, disable=not console.is_terminal
        ) as bar:
            task = bar.add_task(f"{self.workload.name}, {load}", total=count)
            return Run.of(load, await load.drive(send, requests, seed), self.limits)


async def warm_up(
    client: Client, workload: Workload, seed: int | str, extra_body: dict[str, Any] | None = None
) -> None:
    """One short answer for each kind of request. A server that refuses it is not measured."""
    tokens = min(workload.max_tokens, _WARM_TOKENS)
    for kind in workload.shares:
        brief = workload.model_copy(update={"name": kind, "max_tokens": tokens})
        [request] = make_requests(brief, 1, f"{seed} warm-up", extra_body)
        if error := (await client.send(request)).error:
            raise Unavailable(f"A first {kind} request to {client.url} failed: {error}.")
