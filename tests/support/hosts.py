"""A Ray cluster of several hosts: each has its own network, processes, /dev/shm and Ray folder.

Their Python has epd's dependencies, and no epd.
"""

import json
import os
import secrets
import subprocess
import sysconfig
import tempfile
import venv
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.endpoint import wait_until

HEAD = "10.77.0.1"
_APART = ["unshare", "--net", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


def _add_bridge():
    """Only inside a namespace that leads nowhere, such as the one that scripts/isolate makes."""
    try:
        if ip("route", "show", "default") or subprocess.run([*_APART, "true"]).returncode:
            raise OSError
        ip("link", "add", "cluster", "type", "bridge")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this needs a network namespace of its own, in which it can make more")
    ip("address", "add", "10.77.0.254/24", "dev", "cluster")
    ip("link", "set", "cluster", "up")


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


class Host:
    def __init__(self, cluster, number, flags):
        self.link, self.address = f"host{number}", f"10.77.0.{number}"
        script = f"""
            mount -t tmpfs none /dev/shm && mount -t tmpfs none {cluster.folder}/ray
            mount -t sysfs none /sys  # where UCX looks for interfaces
            ip link set lo up
            until ip address add {self.address}/24 dev cluster 2>/dev/null; do sleep 0.05; done
            ip link set cluster up
            "$@" --block --node-ip-address {self.address} --object-store-memory 100000000"""
        command = [*_APART, "sh", "-c", script, "host", *cluster.ray, "start", *flags]
        # In a shared /tmp, the gateway's socket would take events past the network.
        env = cluster.env | ({"TMPDIR": str(cluster.folder / "ray")} if "--head" in flags else {})
        with (cluster.folder / f"{self.link}.log").open("w") as log:
            options = {"env": env, "cwd": cluster.folder, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, **options)
        pid = self.process.pid
        wait_until(lambda: _network_of(pid) != _network_of("self"))
        ip("link", "add", self.link, "type", "veth", "peer", "name", "cluster", "netns", str(pid))
        ip("link", "set", self.link, "master", "cluster", "up")

    def workers(self):
        names = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                names += process.cmdline()[:1]
        return [name for name in names if name.startswith("ray::RankActor")]

    def bytes_received(self):
        return psutil.net_io_counters(pernic=True)[self.link].bytes_sent

    def kill(self):
        """Every process at once, as the first of a namespace takes the rest with it."""
        self.process.kill()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        (folder / "ray").mkdir()
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks who hosts it
        venv.create(folder / "env", symlinks=True)
        [site] = folder.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.python = folder / "env/bin/python"
        self.ray = [self.python, "-m", "ray.scripts.scripts"]
        self.env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "HOME": str(folder),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PATH": f"{self.python.parent}:{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
        }
        self.hosts = []

    def api(self, path):
        headers = {"authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        return httpx.get(
            f"http://{HEAD}:8265/api/{path}", headers=headers, timeout=30, verify=False
        ).json()

    def listed(self, kind, state):
        """Of Ray's nodes, actors or placement groups, those in `state`."""
        with suppress(httpx.HTTPError, ValueError, LookupError):
            return [
                e for e in self.api(f"v0/{kind}")["data"]["result"]["result"] if e["state"] == state
            ]

    def job(self, verb, *arguments, cwd=None):
        command = [*self.ray, "job", verb, "--address", f"http://{HEAD}:8265", *arguments]
        result = subprocess.run(
            command, env=self.env, cwd=cwd, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def ray_cluster(*resources):
    """A head that runs no worker, and a host for each of `resources`."""
    _add_bridge()
    with ExitStack() as stack:
        stack.callback(ip, "link", "delete", "cluster")
        cluster = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        head = [
            "--head",
            "--dashboard-host",
            HEAD,
            "--num-cpus",
            "0",
            "--temp-dir",
            cluster.folder / "ray",
        ]
        others = [
            ["--address", f"{HEAD}:6379", "--num-cpus", "1", "--resources", json.dumps(r)]
            for r in resources
        ]
        for number, flags in enumerate([head, *others], 1):
            cluster.hosts.append(host := Host(cluster, number, flags))
            stack.callback(host.process.wait)
            stack.callback(host.kill)
            if number in (1, 1 + len(resources)):
                wait_until(
                    lambda: len(cluster.listed("nodes", "ALIVE") or ()) == len(cluster.hosts),
                    180,
                    0.5,
                )
        yield cluster
