"""`epd serve` scales real actors, on a Ray that has room for two decoders and one idle GPU."""

import asyncio
import json
from contextlib import closing, contextmanager

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from epd.cluster.environment import gateway_environment
from epd.cluster.placement import ResourceDemand, in_units
from epd.cluster.reservations import Reservations
from epd.cluster.runtime import cluster_address, ray_runtime
from epd.config_speculation import NO_DRAFTS
from tests.support.endpoint import wait_until
from tests.support.pictures import ask
from tests.support.process import serve
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow

SETTINGS = {
    "topology": "1EP1D",
    "dtype": "float32",
    "max_num_seqs": 2,
    **NO_DRAFTS,
    "roles": {"EP": {"num_gpus": 0}, "D": {"num_gpus": 0, "resources": {"decodes": 1}}},
    "autoscaling": {
        "max_replicas": {"D": 3},
        "ttft_seconds": 0.1,
        "itl_seconds": 10,
        "interval_seconds": 0.25,
        "downscale_delay_seconds": 2,
    },
}


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"decodes": 2, "GPU": 1}))
        with ray_runtime(None, False):
            yield


@contextmanager
def served(model, path):
    path.write_text(json.dumps(SETTINGS | {"address": cluster_address()}))
    with serve(model, "--config", path, env=gateway_environment(None)) as server:
        try:
            yield server
        finally:
            print(server.log())


def asked_of_the_autoscaler(resource="decodes"):
    """The amount for which Ray's autoscaler would add nodes, as `ray status` shows them."""
    demands = get_cluster_status(cluster_address()).resource_demands.placement_group_demand
    return sum(each.bundle[resource] * each.count for d in demands for each in d.bundles_by_count)


def test_decoders_come_and_go_with_the_load_and_no_request_fails(tiny, tmp_path):
    with served(tiny, tmp_path / "epd.yaml") as server:
        expected = server.answer(ask("?"), 300).token_ids

        def request(tokens):
            assert server.answer(ask("?"), tokens).token_ids == expected[:tokens]

        def decoders():
            return sorted(w["state"] for w in server.workers() if w["role"] == "D")

        def free_decodes():
            return ray.available_resources().get("decodes", 0)

        with traffic(1, lambda: request(20), pause=0.2):
            with traffic(16, lambda: request(300)):
                wait_until(lambda: decoders() == ["ready", "ready", "starting"], 120, 0.25)
                wait_until(lambda: asked_of_the_autoscaler() == 1, pause=0.25)
                wait_until(lambda: sum(w["running"] > 0 for w in server.workers()[1:]) == 2)
            wait_until(lambda: decoders() == ["ready"], 120, 0.25)
            wait_until(lambda: (asked_of_the_autoscaler(), free_decodes()) == (0, 1), pause=0.25)

        events = server.http.get("/cluster").json()["scaling"]
        assert (events[0]["from"], events[-1]["to"]) == ("1EP1D", "1EP1D")
        assert all(f"to {event['to']}. {event['reason']}" in server.log() for event in events)
        assert "died" not in server.log()
        server.assert_nothing_held()


def test_a_worker_that_waits_for_a_node_takes_a_share_that_comes_free_on_a_gpu():
    half = ResourceDemand("E", 1, in_units({"GPU": 0.5, "CPU": 0.01}))

    async def run(reservations):
        await reservations.plan([half, half])
        (gpu, _), _ = await reservations.take(half), await reservations.take(half)
        waiting = asyncio.create_task(reservations.plan_when_free(half))
        await asyncio.to_thread(wait_until, lambda: asked_of_the_autoscaler("GPU") == 1)
        reservations.leave(half, gpu)
        await waiting
        assert (await reservations.take(half))[0] is gpu

    with closing(Reservations()) as reservations:
        asyncio.run(asyncio.wait_for(run(reservations), 60))
        wait_until(lambda: not asked_of_the_autoscaler("GPU"))
