"""The servers and the library that the benchmarks compare. Each has `send` and `send_all`."""

import asyncio
import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import torch
import transformers
import yaml

from epd.bench.client import Result, connect
from epd.bench.load import at_concurrency
from epd.config import DEFAULT_MODEL
from epd.config_speculation import NO_DRAFTS
from epd.worker.cores import usable_cores
from tests.support.endpoint import wait_until
from tests.support.oracle import Oracle
from tests.support.process import family_of, serve


class Server:
    """It is stopped between its turns, since an idle Ray would take time from the others."""

    def __init__(self, url, pid):
        self.url, self._processes = url, family_of(pid)
        self.send = None

    @asynccontextmanager
    async def turn(self):
        self.each(psutil.Process.resume)
        try:
            await asyncio.sleep(0.5)  # its overdue timers fire
            async with connect(self.url) as client:
                self.send = client.send
                yield self
        finally:
            self.each(psutil.Process.suspend)

    async def send_all(self, requests):
        return await at_concurrency(self.send, requests, len(requests))

    def each(self, action):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                action(process)


@contextmanager
def _paused(url, pid):
    server = Server(url, pid)
    server.each(psutil.Process.suspend)
    try:
        yield server
    finally:
        server.each(psutil.Process.resume)


def _resident(pid):
    """The peak so far, and the present size. Both count the pages of mapped files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return [int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10 for field in ("VmHWM", "VmRSS")]


@contextmanager
def epd(precision, **settings):
    """It also has `start_seconds`, and `memory`: each role's peak and present resident bytes."""
    if precision != "16-bit":
        settings["quantization"] = precision
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        yaml.safe_dump(settings, config)
        config.flush()
        start = time.perf_counter()
        with serve("--config", config.name) as endpoint:
            seconds, workers = time.perf_counter() - start, endpoint.workers()
            with _paused(endpoint.url, endpoint.process.pid) as server:
                server.start_seconds = seconds
                server.memory = lambda: {w["role"]: _resident(w["pid"]) for w in workers}
                yield server


def epd_without_drafts(precision, **settings):
    """For random words or seeded weights, whose answers loop and so flatter speculation."""
    return epd(precision, **NO_DRAFTS, **settings)


@contextmanager
def llama_cpp(setup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", setup.command(port, usable_cores())

    def is_ready():
        if process.poll() is not None:
            raise RuntimeError(f"This ended at once: {' '.join(map(str, command))}")
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_ready, 120, 0.2)
            with _paused(url, process.pid) as server:
                yield server
        finally:
            process.kill()


class Transformers(transformers.generation.BaseStreamer):
    """In this process. Requests that are sent together are one batched `generate`."""

    def __init__(self, dtype, model=DEFAULT_MODEL):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._oracle = Oracle(model, getattr(torch, dtype))

    def cast(self, dtype):
        self._oracle.model.to(getattr(torch, dtype))

    @asynccontextmanager
    async def turn(self):
        yield self

    async def send(self, request):
        return (await self.send_all([request]))[0]

    async def send_all(self, requests):
        start, self._times, tokens = time.perf_counter(), [], requests[0].max_tokens
        rows = [self._oracle.inputs(json.loads(request.body)["messages"]) for request in requests]
        length = min(row["input_ids"].shape[1] for row in rows)  # in place of padding
        batch = {key: torch.cat([row[key][:, -length:] for row in rows]) for key in rows[0]}
        self._oracle.generate(batch, tokens, streamer=self)
        times = self._times[1:]  # the first is the prompt
        return [
            Result(r.kind, tokens, start, times[-1], times, length, output_tokens=len(times))
            for r in requests
        ]

    def put(self, value):
        self._times.append(time.perf_counter())

    def end(self):
        pass
