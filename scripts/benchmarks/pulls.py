"""A pull between two processes of one host, beside a copy within one."""

import multiprocessing
import statistics
import time

import numpy as np

from epd.transfer.exports import Payload
from epd.transfer.progress import ProgressThread
from epd.transfer.pulls import Read
from epd.transfer.region import HostRegion
from epd.transfer.transfers import Transfers

NBYTES = 64 << 20


def _side(transport, value):
    transfers = Transfers("side", transport, 30, time.monotonic)
    transfers.register(region := HostRegion(np.full(NBYTES, value, np.uint8)))
    return transfers, region


def _produce(transport, pipe):
    transfers, region = _side(transport, 1)
    progress, payload = ProgressThread(transfers), Payload([(region, [(0, NBYTES)])], lambda: None)

    def send(handles):
        pipe.send((*handles, transfers.agents))

    while pipe.recv():
        with progress.transfers():
            transfers.exports.start([payload], "", transfers.transports, send)
    progress.close()


def pull_times(transport, rounds):
    """Median seconds of the pull, polled as a worker polls, and of memcpy."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    producer = context.Process(target=_produce, args=(transport, theirs), daemon=True)
    producer.start()
    (transfers, region), source, runs = _side(transport, 0), np.zeros(NBYTES, np.uint8) + 2, []
    for _ in range(1 + rounds):
        pipe.send(True)
        handle, agents = pipe.recv()
        start = time.perf_counter()
        pull = transfers.pulls.pull([Read(handle, region, [(0, NBYTES)])], agents, lambda _: None)
        while not transfers.poll():
            transfers.wait()
        pulled = time.perf_counter() - start
        if not pull.succeeded or (region.data != 1).any():
            raise RuntimeError(f"the pull failed: {pull.error}")
        start = time.perf_counter()
        region.data[:] = source
        runs.append((pulled, time.perf_counter() - start))
    pipe.send(False)
    producer.join()
    return map(statistics.median, zip(*runs[1:], strict=True))
