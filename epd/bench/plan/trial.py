"""A server to measure: `epd serve` as a user would run it, for as long as it is needed."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from epd.bench.plan.profile import Budget
from epd.config_speculation import NO_DRAFTS
from epd.errors import Unavailable

_STOP_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Trial:
    url: str
    api_key: str
    command: psutil.Process  # `epd serve`, from which the server's other processes descend

    def ask(self, path: str, body: Mapping[str, str] | None = None) -> Any:
        """One of the /cluster routes. Scaling answers only when the workers have loaded."""
        try:
            with httpx.Client(timeout=None, trust_env=False, verify=False) as http:  # loopback
                response = http.request(
                    "POST" if body else "GET",
                    self.url + path,
                    json=body,
                    headers={"authorization": f"Bearer {self.api_key}"},
                )
        except httpx.HTTPError as error:
            raise Unavailable(f"The server that was being measured is gone: {error}") from None
        if response.is_error:
            raise Unavailable(response.json()["error"]["message"])
        return response.json()

    def gateway_seconds(self) -> float:
        [gateway] = self.ask("/cluster")["gateways"]
        process = psutil.Process(gateway["pid"])
        return sum(sum(p.cpu_times()[:2]) for p in (process, *process.children(recursive=True)))


@contextmanager
def trial_server(
    settings: Mapping[str, Any], budget: Budget, text_only: bool = False
) -> Iterator[Trial]:
    """One unsplit replica on loopback. On cores it runs on this host, and on no more than those."""
    key, on_gpu = secrets.token_urlsafe(), budget.device == "GPU"
    env = os.environ | {"EPD_API_KEY": key}
    role = "PD" if text_only else "EPD"
    config = {
        **settings,
        "gateways": 1,
        **NO_DRAFTS,  # their gain depends on the text
        "topology": f"1{role}",
        "roles": {role: {"num_gpus": int(on_gpu)}},
    }
    if not on_gpu:
        config.pop("address", None)
        env.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "config.yaml"), Path(folder, "log")
        path.write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "epd", "serve", "--config", str(path), "--port", "0"]
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        try:
            if budget.cores and sys.platform == "linux":  # its workers will inherit this
                os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[: budget.cores])
            yield Trial(_wait_for_url(process, log), key, psutil.Process(process.pid))
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _wait_for_url(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while True:
        ended, text = process.poll() is not None, log.read_text(errors="replace")
        if ended:
            last = text.strip().rpartition("\n")[2].removeprefix("error: ")
            raise Unavailable(last or f"`epd serve` ended with status {process.returncode}.")
        if match := re.search(r"serving at (\S+)/v1", text):
            return match[1]
        time.sleep(0.2)
