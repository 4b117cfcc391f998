"""epd as a Ray job on several hosts. The tests share one cluster, and wear it down in order."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import yaml

from epd.config_speculation import NO_DRAFTS
from tests.support.endpoint import Endpoint, answer_of, tokens_of, wait_until
from tests.support.hosts import HEAD, ip, ray_cluster
from tests.support.pictures import ask, noise
from tests.support.process import ROOT

pytestmark = pytest.mark.slow

KEY = "sesame"
LONG = ask(noise(0), "?"), 1500


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster({"encodes": 1}, {"prefills": 1}, {"decodes": 1}, {"decodes": 1}) as cluster:
        yield cluster


def submit(cluster, name, model, runtime_env=(), **settings):
    config = yaml.safe_load((ROOT / "configs/cluster.yaml").read_text())
    config |= {"model": str(model), "dtype": "float32", "port": 0, "api_key": KEY, **settings}
    config |= NO_DRAFTS
    (path := cluster.folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    flags = "--no-wait", "--submission-id", name, "--working-dir", ".", *runtime_env
    cluster.job("submit", *flags, "--", "python", "-m", "epd", "serve", "--config", path, cwd=ROOT)


def log_when_settled(cluster, name):
    def settled():
        ended = cluster.api(f"jobs/{name}")["status"] not in ("PENDING", "RUNNING")
        log = cluster.api(f"jobs/{name}/logs")["logs"]
        return (ended or "curl" in log) and log + cluster.api(f"jobs/{name}")["message"]

    return wait_until(settled, 300, 0.5)


def endpoint(cluster, name):
    url = re.search(rf"serving at (http://{HEAD}:\d+)/v1", log := log_when_settled(cluster, name))
    assert url, log
    return Endpoint(url[1], KEY)


@pytest.fixture(scope="module")
def job(cluster, tiny):
    roles = {
        role: {"resources": {name: 1}}
        for role, name in zip("EPD", ("encodes", "prefills", "decodes"), strict=True)
    }
    runtime_env = "--runtime-env", "configs/runtime-env.yaml"
    submit(
        cluster,
        "first",
        tiny,
        runtime_env,
        roles=roles,
        transport="nixl",
        network_interface="cluster",
        drain_seconds=55,
    )
    return endpoint(cluster, "first")


@pytest.fixture(scope="module")
def undisturbed(job):
    return job.answer(*LONG).token_ids


def host_of_busy_decoder(cluster, job):
    [node] = [w["node"] for w in job.workers() if w["role"] == "D" and w["running"]]
    [address] = [n["node_ip"] for n in cluster.listed("nodes", "ALIVE") if n["node_id"] == node]
    return next(host for host in cluster.hosts if host.address == address)


def test_the_hosts_have_no_epd(cluster):
    command = cluster.python, "-c", "import epd"
    result = subprocess.run(command, cwd=cluster.folder, env=cluster.env, capture_output=True)
    assert b"No module named 'epd'" in result.stderr


def test_each_stage_has_its_own_host_and_tensors_cross_by_tcp(cluster, job, tiny_oracle):
    assert len({worker["node"] for worker in job.workers()}) == 4
    messages = ask(noise(size=(64, 64)), noise(), "?")
    before = sum(host.bytes_received() for host in cluster.hosts[1:])
    completion = job.chat(messages)
    pulls = [span for span in job.spans(completion) if "bytes" in span]
    assert answer_of(completion) == tiny_oracle.greedy(messages)
    assert {(s["name"], s["transport"]) for s in pulls} == {
        (f"pull_{n}", "nixl") for n in ("pixels", "embeddings", "kv")
    }
    assert sum(host.bytes_received() for host in cluster.hosts[1:]) - before > sum(
        s["bytes"] for s in pulls
    )


def test_a_second_deployment_shares_the_cluster_and_a_third_is_told_what_is_missing(
    cluster, job, tiny
):
    submit(
        cluster,
        "second",
        tiny,
        topology="1EPD",
        roles={"EPD": {"resources": {"node:10.77.0.2": 0.01}}},
    )
    submit(cluster, "third", tiny, roles={"D": {"num_gpus": 1}})
    assert "need 2 GPU, and the cluster has 0 GPU free" in log_when_settled(cluster, "third")
    assert endpoint(cluster, "second").answer(ask("?")) == job.answer(ask("?"))


def test_a_stream_outlives_a_cut_link(cluster, job, undisturbed):
    stream = job.chat(*LONG, stream=True)
    first, host = tokens_of(islice(stream, 5)), host_of_busy_decoder(cluster, job)
    ip("link", "set", host.link, "down")
    more = tokens_of(islice(stream, 1000))
    ip("link", "set", host.link, "up")
    assert first + more + tokens_of(stream) == undisturbed
    wait_until(
        lambda: {w["state"] for w in job.workers()} == {"ready"} and not job.holdings(), 120, 0.5
    )


def test_a_stream_outlives_its_node(cluster, job, undisturbed):
    stream = job.chat(*LONG, stream=True)
    first = tokens_of(islice(stream, 5))
    host_of_busy_decoder(cluster, job).kill()
    assert first + tokens_of(stream) == undisturbed


def test_stopping_the_job_drains_and_removes_its_actors_and_groups(cluster, job, undisturbed):
    with ThreadPoolExecutor(9) as pool:
        streams = [job.chat(*LONG, stream=True) for _ in range(8)]
        stopping = pool.submit(cluster.job, "stop", "first")
        answers = pool.map(tokens_of, streams)
        wait_until(lambda: job.http.get("/health").status_code == 503)
        assert list(answers) == [undisturbed] * 8
        stopping.result()
    wait_until(
        lambda: sum(len(h.workers()) for h in cluster.hosts if h.process.poll() is None) == 1
    )
    groups = cluster.api("v0/placement_groups")["data"]["result"]["result"]
    assert [group["state"] for group in groups if group["state"] != "REMOVED"] == ["CREATED"]


def test_losing_the_head_leaves_no_worker(cluster):
    head, host = cluster.hosts[:2]
    assert host.workers()
    head.kill()
    wait_until(lambda: host.process.poll() is not None or not host.workers(), 90, 0.5)
