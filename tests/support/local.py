"""The whole product in this process, but for Ray: real stages, NIXL, router and uvicorn."""

import asyncio
import gc
import os
import queue
import tempfile
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from fastapi.dependencies import models as fastapi_caches

from epd.cluster.deployment import Deployment, DeploymentSpec
from epd.cluster.group import Group
from epd.config import Config
from epd.config_speculation import NO_DRAFTS
from epd.errors import WorkerLost
from epd.protocol.messages import Hint
from epd.router.pixels import PixelSource
from epd.router.router import Router
from epd.router.workers import RankInfo, WorkerInfo
from epd.server.http_server import Server
from epd.server.listener import bind, url_of
from epd.worker.assembly import assemble, assemble_follower
from epd.worker.cores import CoreShare
from epd.worker.loop import Worker
from epd.worker.rank_context import RankContext
from tests.support.endpoint import Endpoint, at_once

CPU = torch.device("cpu")
DRAFTS = {"speculative_config": {}}
# What a step drafts depends on its speed, and tests count steps or need a stream to last.
# The tiny models' tensors are so small that they would otherwise travel inline.
SETTINGS = {"dtype": "float32", "transport": "nixl", **NO_DRAFTS}

_stopped = threading.Event()


def free_stopped_servers():
    """Each has some 50 descriptors and 8 threads. FastAPI's caches would keep it, by its routes."""
    if _stopped.is_set():
        _stopped.clear()
        for cache in vars(fastapi_caches).values():
            if hasattr(cache, "cache_clear"):
                cache.cache_clear()
        gc.collect()


class Gate:
    """Stops whoever passes, while it is shut."""

    def __init__(self):
        self.reached = threading.Event()
        self.passes = 0
        self.after = None, None  # so many passes, call this
        self._open = threading.Event()
        self._open.set()

    @property
    def is_open(self):
        return self._open.is_set()

    def __call__(self):
        self.passes += 1
        if self.passes == self.after[0]:
            self.after[1]()
        self.reached.set()
        self._open.wait()

    @contextmanager
    def shut(self):
        self._open.clear()
        self.reached.clear()
        try:
            yield self
        finally:
            self._open.set()


class LocalWorker:
    """Tests can hold its forward passes and its transfers, and see or change its commands."""

    def __init__(self, family, config, worker_id, role, folder):
        size, meeting = config.ranks(role), folder / uuid.uuid4().hex

        def load(rank):
            group = Group(meeting, rank, size, CPU)
            context = RankContext(worker_id, role, CPU, getattr(torch, config.dtype), ranks=group)
            return (assemble_follower if rank else assemble)(family, config, context)

        (self.pipeline, self.capacity), *self.followers = at_once(load, range(size))
        ranks = tuple(RankInfo("here", os.getpid(), n, size, "cpu", ()) for n in range(size))
        self.info = WorkerInfo(
            worker_id, role, ranks, self.capacity.transports, self.capacity.fallbacks
        )
        self.compute, self.transfer = Gate(), Gate()
        self.commands, self.batches = [], []
        self.answers_pings = True
        self.tamper = lambda command: command
        self._install_gates()
        self.worker = Worker(self.pipeline, CoreShare(folder / "cores", 1), config.hang_seconds)

    def connect(self, gateway, agents):
        self._gateway = gateway
        return LocalConnection(self, gateway)

    def submit(self, commands):
        """As the gateway that connected last, but unrecorded."""
        self.worker.submit(self._gateway, commands)

    async def dismiss(self, gateway):
        self.worker.dismiss(gateway)

    async def counts(self):
        return self.worker.counts()

    def die(self):
        self.worker._halt("it was killed")

    def stop(self):
        self.worker.stop()
        for follower in self.followers:
            follower.join()

    async def ping(self):
        while not self.answers_pings:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.worker.link({}, ())

    def _install_gates(self):
        transfers = self.pipeline.transfers
        poll = transfers.poll

        def wrap(owner, name, wrapper):
            if owner:
                setattr(owner, name, partial(wrapper, getattr(owner, name)))

        def gated(run, batch):
            self.compute()
            return run(batch)

        # Batches are recorded under the worker's lock, so that none appears after its release.
        def scheduled(schedule):
            if batch := schedule():
                self.batches.append(batch)
            return batch

        def counted(count, batch):
            self.batches.append(batch)
            count(batch)

        def gated_poll():  # runs under the worker's lock, so it skips its turn and does not wait
            if self.transfer.is_open:
                return poll()
            if transfers.pulls.open:
                self.transfer.reached.set()
            return False

        wrap(self.pipeline._encode, "_count", counted)
        wrap(self.pipeline._encode, "_encode", gated)
        wrap(self.pipeline._engine, "_schedule", scheduled)
        wrap(self.pipeline._engine, "_launch", gated)
        transfers.poll = gated_poll


class LocalConnection:
    def __init__(self, local, gateway):
        self.local, self.info, self.ping = local, local.info, local.ping
        self.sent = self.taken = 0
        self._gateway = gateway
        self._events = local.worker.attach(gateway, {})

    def send(self, command):
        self.sent = self.taken = self.sent + 1
        if not isinstance(command, Hint):
            self.local.commands.append(command)
            command = self.local.tamper(command)
        if command:
            self.local.worker.submit(self._gateway, [command])

    async def events(self):
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue()

        def relay():
            with suppress(RuntimeError):  # the loop has closed
                try:
                    for events in self._events:
                        loop.call_soon_threadsafe(inbox.put_nowait, events)
                except WorkerLost as error:
                    loop.call_soon_threadsafe(inbox.put_nowait, error)

        threading.Thread(target=relay, daemon=True).start()
        while isinstance(events := await inbox.get(), list):
            yield events
        raise events

    async def load(self):
        return self.local.worker.load()

    async def counts(self):
        return self.local.worker.counts()


class LocalLauncher:
    def __init__(self, spec, folder):
        self.workers = {}  # the latest of each id
        self.started = []
        self.room = 1000  # for so many workers
        self.waiting = []  # the roles that wait for room
        self.launch = Gate()
        self.on_start = lambda worker: None
        self._spec, self._folder = spec, folder
        self._running, self._stopping = set(), []

    def lack(self, replicas, instead):
        wanted = sum(replicas.values()) + (0 if instead else len(self._running))
        return "there is no room" if wanted > self.room else None

    async def plan(self, replicas):
        assert not self.lack(replicas, instead=False)

    async def wait_for_room(self, role):
        self.waiting.append(role)
        try:
            while self.lack({role: 1}, instead=False):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        finally:
            self.waiting.remove(role)

    async def start(self, worker_id, role):
        def load():
            self.launch()
            return LocalWorker(model.family, model.config, worker_id, role, self._folder)

        model = self._spec
        self.workers[worker_id] = worker = await asyncio.to_thread(load)
        self.started.append(worker)
        self.on_start(worker)
        self._running.add(worker)
        return worker, worker.capacity.kv_tokens

    def stop(self, worker):
        self._running.remove(worker)
        for survivor in self._running:
            for rank in (survivor.worker, *survivor.followers):
                with suppress(WorkerLost):
                    rank.link({}, list(worker.pipeline.transfers.agents))
        self._stopping.append(thread := threading.Thread(target=worker.stop))
        thread.start()

    def keep_only(self, workers):
        for worker in self._running - set(workers):
            self.stop(worker)

    def close(self):
        self.keep_only(())
        for thread in self._stopping:
            thread.join()


@contextmanager
def deploy_locally(spec):
    """In place of `epd.cluster.deployment.deploy`."""
    config, planner = spec.config, spec.planner
    with ExitStack() as stack:
        stack.callback(_stopped.set)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pixels = stack.enter_context(closing(PixelSource(planner.items, config)))
        launcher = stack.enter_context(closing(LocalLauncher(spec, folder)))
        router = Router(planner, pixels, spec.context, config)
        yield Deployment(config, router, launcher, spec.adapters)


@contextmanager
def serve_locally(model, topology="1E1P1D", **settings):
    """Yields an Endpoint, whose `local` has the workers by id. Checks that nothing stays held."""
    config = Config(model=str(model), topology=topology, **SETTINGS | settings)
    with ExitStack() as stack:
        deployment = stack.enter_context(deploy_locally(DeploymentSpec(config)))
        listener = stack.enter_context(bind(config.host, settings.get("port", 0)))
        started = queue.Queue()

        async def serve():
            try:
                async with deployment.running() as link:
                    server = Server(link, deployment.config, listener, lambda: started.put(server))
                    await server.run_until_stopped()
            except Exception as error:
                started.put(error)

        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        thread.start()
        stack.callback(thread.join)
        if isinstance(server := started.get(timeout=60), Exception):
            raise server
        stack.callback(setattr, server, "should_exit", True)
        endpoint = Endpoint(
            url_of(listener, config), config.api_key and config.api_key[0].get_secret_value()
        )
        endpoint.launcher, endpoint.router = deployment.launcher, deployment.router
        endpoint.local, endpoint.uvicorn = deployment.launcher.workers, server
        yield endpoint
        if not server.should_exit:
            endpoint.assert_nothing_held()
            with deployment.router.pixels.progress.transfers() as transfers:
                assert len(transfers.leases) == 0
