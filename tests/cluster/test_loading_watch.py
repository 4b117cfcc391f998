"""The launcher pings a worker while that loads."""

import asyncio
import gc
from types import SimpleNamespace

import pytest

from epd.cluster.launcher import RayLauncher

pytestmark = pytest.mark.slow  # it imports Ray


def test_a_load_that_ends_during_a_ping_logs_no_error(caplog):
    async def end_during_a_ping():
        pinged = asyncio.Event()

        async def ping():
            pinged.set()
            await asyncio.Event().wait()

        actor = SimpleNamespace(__ray_ready__=SimpleNamespace(remote=ping))
        watching = asyncio.create_task(RayLauncher._watch(None, [actor]))
        await pinged.wait()
        watching.cancel()
        await asyncio.wait([watching])

    asyncio.run(end_during_a_ping())
    gc.collect()
    assert "never retrieved" not in caplog.text
