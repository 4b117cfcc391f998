"""The router's work for a request does not grow with the number of other requests."""

import asyncio
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest

from epd.config import Config
from epd.router.registry import WorkerRegistry
from epd.router.replicas import Replica
from epd.router.traces import Traces
from tests.support.work import lines_run


class Scanned(dict):
    """Iterates in Python, so that a scan which `sum` or `list` would make in C counts as lines."""

    def __iter__(self):
        for key in super().__iter__():  # noqa: UP028
            yield key

    def values(self):
        return (self[key] for key in self)


def lines_to_route(requests, suspects):
    """Ordinary requests pile up on one worker. Suspects each wait for a trial of their own."""

    async def route(registry, stack):
        with ExitStack() if suspects else nullcontext(stack) as held:
            channel = held.enter_context(registry.open_channel("request", movable=True))
            if suspects:
                held.enter_context(registry.quarantine.trial(channel, 1))
            await registry.choose(channel, "P", lambda _: 1)

    async def route_all():
        registry = WorkerRegistry(Traces(), Config(topology="1PD"))
        worker = SimpleNamespace(info=SimpleNamespace(id="PD0", role="PD"), send=lambda _: None)
        registry.replicas.append(replica := Replica(worker, work=Scanned()))
        with ExitStack() as stack:
            await asyncio.gather(*(route(registry, stack) for _ in range(requests)))
            assert replica.backlog == (0 if suspects else requests)
        assert replica.backlog == 0

    return lines_run(lambda: asyncio.run(route_all()))


@pytest.mark.parametrize("suspects", [False, True])
def test_ten_times_the_requests_take_ten_times_the_work(suspects, monkeypatch):
    monkeypatch.setattr("epd.router.quarantine._GATHER_SECONDS", 0)
    assert lines_to_route(400, suspects) < 11 * lines_to_route(40, suspects)
