"""A `GpuRegion` over host memory: its copies are real, and NIXL refuses to register it."""

import itertools
import os
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd.errors import LeaseExpired
from epd.transfer import staging
from epd.transfer.bandwidth import LinkSpeed, log_slowest
from epd.transfer.exports import Payload
from epd.transfer.extents import pair, windows
from epd.transfer.pulls import Read
from epd.transfer.region import HostRegion
from epd.transfer.tensors import GpuRegion, region_of
from epd.transfer.transfers import Transfers
from tests.support.endpoint import wait_until

BLOCK = 20_000
SEEDS = itertools.count()


class Side:
    def __init__(self, folder, on_gpu, transport="nixl", clock=time.monotonic):
        self.transfers = Transfers("side", transport, 60, clock, folder)
        self.blocks = torch.from_numpy(np.random.default_rng(next(SEEDS)).random((8, BLOCK // 8)))
        self.region = GpuRegion(self.blocks, 7000) if on_gpu else region_of(self.blocks)
        self.transfers.register(self.region)

    def export(self, *block_lists):
        runs = [[(self.region, self.region.extents(blocks))] for blocks in block_lists]
        payloads = [Payload(each, lambda: None) for each in runs]
        handles = []
        self.transfers.exports.start(payloads, "r", self.transfers.transports, handles.extend)
        return wait_until(lambda: handles or (self.transfers.poll() and handles), pause=0.001)

    def pull(self, owner, handles, *block_lists):
        pairs = zip(handles, block_lists, strict=True)
        reads = [Read(handle, self.region, self.region.extents(blocks)) for handle, blocks in pairs]
        pull = self.transfers.pulls.pull(reads, owner.transfers.agents, lambda _: None)
        settle(owner, self)
        return pull


def settle(*sides):
    def idle():
        return [side.transfers.poll() for side in sides] and not any(
            side.transfers.pulls.open for side in sides
        )

    wait_until(idle, pause=0.001)


@pytest.mark.parametrize(
    ("transport", "owner_on_gpu", "consumer_on_gpu"),
    [("nixl", True, True), ("nixl", False, True), ("nixl", True, False), ("shm", True, True)],
)
def test_blocks_pass_through_the_host(
    tmp_path, monkeypatch, transport, owner_on_gpu, consumer_on_gpu
):
    monkeypatch.setattr(staging, "_WINDOW_BYTES", 9000)
    owner, consumer = (Side(tmp_path, on, transport) for on in (owner_on_gpu, consumer_on_gpu))
    expected = consumer.blocks.clone()
    expected[[7, 0, 1, 4]] = owner.blocks[[2, 3, 6, 0]]

    pull = consumer.pull(owner, owner.export([2, 3, 6], [0]), [7, 0, 1], [4])

    assert (pull.succeeded, pull.transport) == (True, transport)
    assert torch.equal(consumer.blocks, expected)
    wait_until(lambda: owner.transfers.poll() is not None and not len(owner.transfers.leases))


def test_a_staged_handle_expires_with_its_lease(tmp_path):
    owner, consumer = Side(tmp_path, True), Side(tmp_path, True)
    handles = owner.export([1])
    owner.transfers.release("r")
    assert isinstance(consumer.pull(owner, handles, [0]).error, LeaseExpired)


def test_one_warning_covers_every_pool(tmp_path, caplog):
    side = Side(tmp_path, True)
    side.transfers.register(second := GpuRegion(torch.empty(2, BLOCK)))
    assert second.descriptor.staged
    assert caplog.text.count("staged through host memory") == 1


def test_a_gpus_pool_is_registered_and_named_under_its_own_index(tmp_path):
    class OnSecondGpu(torch.Tensor):
        device = torch.device("cuda", 1)

    side, calls = Side(tmp_path, False), []
    side.transfers._agent._agent.register_memory = lambda *arguments: calls.append(arguments)
    side.region = GpuRegion(side.blocks.as_subclass(OnSecondGpu))
    side.transfers.register(side.region)
    [piece] = side.export([2])[0].pieces
    assert calls == [([(side.blocks.data_ptr(), 8 * BLOCK, 1, "")], "VRAM")]
    assert (piece.memory, piece.device_index) == ("VRAM", 1)


@pytest.mark.parametrize(("given", "used"), [(None, "on"), ("off", "off")])
def test_ucx_is_told_to_read_over_cuda_ipc_before_it_starts(tmp_path, given, used):
    name, seen = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY", []
    with (
        mock.patch.dict(os.environ, {name: given} if given else {}),
        mock.patch("epd.transfer.transfers.NixlAgent", lambda *_: seen.append(os.getenv(name))),
    ):
        Transfers("D0", "nixl", 60, time.monotonic, tmp_path, enter_gpu=lambda: None)
    assert seen == [used]


def test_each_thread_enters_the_gpu_before_it_drives_nixl(tmp_path):
    thread, calls = threading.local(), []
    with mock.patch.dict(os.environ), mock.patch("epd.transfer.transfers.NixlAgent") as kind:
        transfers = Transfers(
            "D0", "nixl", 60, time.monotonic, tmp_path, lambda: setattr(thread, "entered", True)
        )
    for method in (kind().connect, kind().notifications):
        method.side_effect = lambda *_: calls.append(hasattr(thread, "entered")) or []
    for drive in (lambda: transfers.link({"P0": b""}, []), transfers.poll):
        (fresh := threading.Thread(target=drive)).start()
        fresh.join()
    assert calls == [True, True]


def test_a_gpu_worker_without_nixl_warns(tmp_path, caplog):
    """NIXL does not start at all if there is a GPU and UCX_TLS leaves out CUDA."""
    refusal = mock.patch("epd.transfer.transfers.NixlAgent", side_effect=RuntimeError("UCX_TLS"))
    with mock.patch.dict(os.environ), refusal:
        Transfers("E0", "auto", 60, time.monotonic, tmp_path)
        Transfers("D0", "auto", 60, time.monotonic, tmp_path, enter_gpu=lambda: None)
    assert [r.getMessage() for r in caplog.records if r.levelname == "WARNING"] == [
        "D0 cannot use NIXL (UCX_TLS), and uses shared memory."
    ]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_link_is_measured_when_a_peer_joins(tmp_path, on_gpu):
    old = Side(tmp_path, False, clock=itertools.count(step=2**-20).__next__)
    new, gateway = Side(tmp_path, False), Side(tmp_path, False)
    old.transfers.measure_links(HostRegion(landed := np.zeros(1 << 20, np.uint8)))
    scratch = torch.ones(1, 1 << 20, dtype=torch.uint8)
    new.transfers.measure_links(GpuRegion(scratch) if on_gpu else region_of(scratch))
    joined = new.transfers.agents | gateway.transfers.agents
    assert old.transfers.probe.links_from(joined, 0) == []

    old.transfers.link(joined, [])
    settle(old, new)

    [link] = old.transfers.probe.links_from(joined, 0)
    assert (link.source, link.target) == ("DRAM", "DRAM")
    assert 0 < link.speed <= 2**40  # by this clock a read takes a tick or more
    assert on_gpu or landed.all()
    assert not old.transfers.pulls.bytes


@pytest.mark.parametrize(
    ("speeds", "target", "level", "text"),
    [
        ([9e9, 3e8], "VRAM", "WARNING", "only 0.30 GB/s, so NIXL probably uses TCP"),
        ([9e9], "VRAM", "INFO", "P0 to D0, DRAM to VRAM: 9.00 GB/s or more"),
        ([3e8], "DRAM", "INFO", "0.30 GB/s or more"),
        ([], "VRAM", "WARNING", "could not be measured"),
    ],
)
def test_a_slow_link_to_a_gpu_is_a_warning(caplog, speeds, target, level, text):
    with caplog.at_level("INFO", "epd.transfer.bandwidth"):
        log_slowest("P0", "D0", [LinkSpeed(speed, "DRAM", target) for speed in speeds])
    assert [(r.levelname, text in r.getMessage()) for r in caplog.records] == [(level, True)]


EXTENTS = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 9)), max_size=6)


@given(sources=EXTENTS, targets=EXTENTS, size=st.integers(1, 12))
def test_windows_keep_every_byte_and_fill_without_overlap(sources, targets, size):
    expected = [(a + i, b + i) for a, b, n in pair(sources, targets) for i in range(n)]
    fillings = list(windows(pair(sources, targets), size))
    assert [(a + i, b + i) for f in fillings for a, _, b, n in f for i in range(n)] == expected
    for filling in fillings:
        places = [at + i for _, at, _, length in filling for i in range(length)]
        assert places == list(range(len(places))) and len(places) <= size
