"""The server as a process: what it prints, opens, burns and leaves behind."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.support.endpoint import tokens_of, wait_until
from tests.support.pictures import ask, noise, photo
from tests.support.process import EPD, ROOT, family_of, run_epd, serve, survivors

pytestmark = pytest.mark.slow


def shared_memory():
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    return {*Path("/dev/shm").iterdir(), *(line.split()[1] for line in segments)}


def maps_of(process):
    with suppress(OSError):
        return Path(f"/proc/{process.pid}/maps").read_text()
    return ""


class TestDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def default(cls):
        with serve() as endpoint:
            yield endpoint

    def test_the_printed_request_is_answered_rightly(self, default):
        command = re.search(r"curl .*?}'\n", default.log(), re.DOTALL)[0]
        response = subprocess.run(command, shell=True, capture_output=True, check=True).stdout
        answer = json.loads(response)["choices"][0]["message"]["content"].lower()
        assert "red" in answer
        assert "circle" in answer

    def test_the_tuned_path_knows_a_cat(self, default):
        completion = default.chat(ask(photo("chelsea.png"), "What animal is this?", detail="low"))
        assert "cat" in completion.choices[0].message.content.lower()
        assert "native kernels" in default.log()
        wait_until(lambda: re.search(r"P0 to D0, DRAM to DRAM: [\d.]+ GB/s", default.log()))

    def test_the_clients_parse_works_on_a_photograph(self, default):
        class Sighting(pydantic.BaseModel):
            animal: Literal["dog", "cat", "horse"]
            outdoors: bool

        completion = default.client.chat.completions.parse(
            model=default.model,
            messages=ask(photo("chelsea.png"), "What animal is this?", detail="low"),
            response_format=Sighting,
            temperature=0,
        )
        assert completion.choices[0].message.parsed.animal == "cat"

    @pytest.mark.exhaustive
    def test_guidellm_completes_an_image_benchmark(self, default, tmp_path):
        report = tmp_path / "report.json"
        command = [
            *(ROOT / ".venv/peers/bin/guidellm", "run", "--disable-console"),
            *("--backend", f"kind=openai_http,target={default.url}"),
            *("--profile", "kind=synchronous"),
            *("--constraint", "kind=max_requests,count=2"),
            *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=8"),
            *("--data", "kind=synthetic_image,width=256,height=64"),
            *("--output", f"kind=json,path={report}"),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
        assert (len(requests["successful"]), requests["errored"]) == (2, [])
        assert all(request["prompt_tokens"] > 5 * 64 for request in requests["successful"])

    def test_status_lists_the_workers(self, default):
        rows = run_epd("status", "--url", default.url).stdout.splitlines()[2:]
        assert [row.split()[:2] for row in rows] == [[w, "ready"] for w in ("E0", "P0", "D0")]

    def test_everything_listens_on_loopback_and_no_dashboard_runs(self, default):
        processes = family_of(default.process.pid)
        sockets = [connection for p in processes for connection in p.net_connections()]
        addresses = {
            end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end
        }
        assert {a for a in addresses if not ipaddress.ip_address(a).is_loopback} == set()
        assert not any("dashboard/dashboard.py" in " ".join(p.cmdline()) for p in processes)

    def test_ray_runs_no_autoscaler_and_takes_no_port_that_another_ray_needs(self, default):
        processes = family_of(default.process.pid)
        assert not any("_private/monitor.py" in " ".join(p.cmdline()) for p in processes)
        ports = {connection.laddr.port for p in processes for connection in p.net_connections()}
        assert 52365 not in ports  # where Ray's agent listens by default

    def test_workers_do_not_give_way_to_every_other_program(self, default):
        assert {os.getpriority(os.PRIO_PROCESS, w["pid"]) for w in default.workers()} == {
            os.nice(0)
        }

    def test_an_idle_cluster_uses_under_a_fifth_of_a_core(self, default):
        default.chat(ask("Hello"), 4)
        time.sleep(2)
        processes = family_of(default.process.pid)
        before = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(10)
        assert sum(sum(p.cpu_times()[:2]) for p in processes) - before < 0.2 * 10


def test_ctrl_c_in_mid_stream_leaves_no_process_or_shared_memory():
    before = shared_memory()
    with serve("--config", ROOT / "configs/laptop.yaml") as server:
        processes = family_of(server.process.pid)
        stream = server.chat(ask("Tell a story."), 8000, stream=True)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert survivors(processes) == []
        assert "Traceback" not in server.log()
    assert shared_memory() <= before


def test_one_logical_gpu_is_shared_rescaled_when_full_and_left_clean_by_sigterm(tiny, tiny_oracle):
    arguments = tiny, "--config", ROOT / "configs/one-gpu.yaml", "--dtype", "float32"
    before, messages = shared_memory(), ask(noise(), "?")
    with serve(*arguments, env={"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}) as server:
        assert [worker["gpu_ids"] for worker in server.workers()] == [["0"]] * 3
        assert server.answer(messages) == tiny_oracle.greedy(messages)
        expected = server.answer(messages, 1500).token_ids

        assert "2 GPU" in run_epd("scale", "2E1P1D", "--url", server.url).stderr
        stream = server.chat(messages, 1500, stream=True)
        assert run_epd("scale", "1EP1D", "--url", server.url).stdout.startswith("1EP1D at")
        assert tokens_of(stream) == expected

        processes = family_of(server.process.pid)
        stream = server.chat(messages, 1500, stream=True)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert tokens_of(stream) == expected
        assert server.process.wait(60) == 0
        assert survivors(processes) == []
        assert "Traceback" not in server.log()
    assert shared_memory() <= before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")
def test_on_a_real_gpu_each_pool_follows_its_fraction(tiny):
    arguments = "--config", ROOT / "configs/one-gpu.yaml", "--max-num-seqs", "10000000"
    with serve(tiny, *arguments, "--gpu-memory-utilization", "0.8", "--dtype", "float32") as server:
        assert {worker["device"] for worker in server.workers()} == {"cuda:0"}
        pools = dict(re.findall(r"([PD])0: .*KV for ([\d,]+)", server.log()))
    prefill, decode = (int(pools[role].replace(",", "")) * 512 for role in "PD")  # bytes a token
    total = torch.cuda.get_device_properties(0).total_memory
    assert decode - prefill == pytest.approx(total * 0.8 * (0.5 - 0.35), abs=1 << 29)


class TestTwoLogicalGpus:
    """These share a server, and the last kills it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, tmp_path_factory):
        config = tmp_path_factory.mktemp("config") / "epd.yaml"
        config.write_text((ROOT / "configs/one-gpu.yaml").read_text() + "heartbeat_seconds: 2\n")
        arguments = tiny, "--config", config, "--log-format", "json", "--trust-remote-code"
        with serve(*arguments, env={"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}) as server:
            yield server

    def test_every_process_logs_json(self, server):
        def said():
            records = map(json.loads, server.log().rpartition("\n")[0].splitlines())
            return {(r["source"], r["level"], r["message"][:12]) for r in records}

        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
            client.sendall(b"no HTTP\r\n\r\n")
        expected = {
            ("serve", "INFO", "Ignoring --t"),
            ("serve", "INFO", "epd is servi"),
            ("G0", "INFO", "request"),
            ("G0", "WARNING", "Invalid HTTP"),
        }
        if not torch.cuda.is_available():
            expected |= {(name, "WARNING", f"{name} was given") for name in ("E0", "P0", "D0")}
        wait_until(lambda: expected <= said() and any(s[0] == "controller" for s in said()))

    def test_fractions_take_one_of_them(self, server):
        assert [worker["gpu_ids"] for worker in server.workers()] in ([["0"]] * 3, [["1"]] * 3)

    def test_a_worker_that_freezes_while_it_loads_fails_the_change(self, server):
        def newcomer():
            loading = (p for p in family_of(server.process.pid) if p.pid not in known)
            return next((p for p in loading if "libtorch" in maps_of(p)), None)

        known = {server.process.pid, *(worker["pid"] for worker in server.workers())}
        with ThreadPoolExecutor(1) as pool:
            scaling = pool.submit(server.post, "/cluster/scale", topology="2E1P1D")
            (frozen := wait_until(newcomer, 60)).suspend()
            assert "did not answer for 8 s while it started" in scaling.result().text
        assert server.http.get("/cluster").json()["topology"] == "1E1P1D"
        wait_until(lambda: not survivors([frozen]))

    def test_a_lone_gateway_is_replaced_and_no_worker_is(self, server):
        before, expected = server.http.get("/cluster").json(), server.answer(ask("?"))
        stream = server.chat(ask("?"), 1900, stream=True)
        os.kill(before["gateways"][0]["pid"], signal.SIGKILL)
        with pytest.raises(Exception, match="onnection"):
            list(stream)
        wait_until(lambda: "Gateway G0 has ended" in server.log())
        assert server.answer(ask("?")) == expected  # its connection waits for the replacement
        server.assert_nothing_held()
        assert [w["pid"] for w in server.workers()] == [w["pid"] for w in before["workers"]]

    def test_sigterm_to_a_gateway_is_not_logged_as_a_death(self, server):
        deaths = server.log().count("has ended")
        os.kill(server.http.get("/cluster").json()["gateways"][0]["pid"], signal.SIGTERM)
        wait_until(lambda: "Gateway G0 has stopped in order" in server.log())
        assert server.log().count("has ended") == deaths
        assert server.answer(ask("?"), 1).token_ids

    def test_a_killed_command_leaves_no_worker(self, server):
        processes = family_of(server.process.pid)
        server.process.kill()
        try:
            wait_until(lambda: not survivors(processes), 60)
        finally:
            for process in survivors(processes):
                process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_leaves_no_process(tiny, number):
    command = [*EPD, "serve", tiny, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: any("ray::" in p.name() for p in family_of(process.pid)), 120)
        processes = family_of(process.pid)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: not survivors(processes), 5)


def test_a_short_chaos_run():
    """It covers F1: a prefill replica is replaced while decode knows its old agent."""
    command = [sys.executable, "-m", "scripts.chaos", "--requests", "60", "--faults", "5"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
