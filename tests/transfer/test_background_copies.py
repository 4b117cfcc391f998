"""No call to `Transfers` waits for a bulk copy, and a poll's work does not grow with the load."""

import threading
from functools import partial

import nixl
import pytest
import torch

from epd.transfer import shm
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.leases import LeaseTable
from epd.transfer.region import HostRegion
from epd.transfer.tensors import GpuRegion
from tests.support.endpoint import wait_until
from tests.support.work import lines_run
from tests.transfer.sides import Side

BULK = 2 << 20


class Gate:
    """Holds the calls to a method until `open`. The test's own thread must never get here."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._open = threading.Event(), threading.Event()
        method, polling = getattr(owner, name), threading.current_thread()

        def gated(*arguments):
            if not self._open.is_set():
                self.reached.set()
                assert threading.current_thread() is not polling, f"{name} ran under the lock"
                self._open.wait(30)
            return method(*arguments)

        monkeypatch.setattr(owner, name, gated)
        self.open = self._open.set


def poll_until(condition, *sides):
    wait_until(lambda: [side.transfers.poll() for side in sides] and condition(), 10, 0.001)


def on_gpu(data, block):
    return GpuRegion(torch.from_numpy(data).view(-1, block))


EXPORTS = [
    ("shm", HostRegion, (shm, "_reserve")),
    ("shm", HostRegion, (HostRegion, "copy_out")),
    ("inline", HostRegion, (HostRegion, "copy_out")),
    ("nixl", on_gpu, (GpuRegion, "copy_out")),
]


@pytest.mark.parametrize(("transport", "region", "held"), EXPORTS)
def test_an_export_is_ready_when_its_copy_ends(tmp_path, monkeypatch, transport, region, held):
    owner, consumer = Side(tmp_path, transport, BULK, region), Side(tmp_path, transport, BULK)
    gate = Gate(monkeypatch, *held)
    handles = owner.start_export([3])
    poll_until(gate.reached.is_set, owner)
    assert (handles, owner.log, owner.transfers.active) == ([], [], True)

    gate.open()
    poll_until(lambda: handles, owner)
    pull = consumer.pull(owner, *handles, [0])
    poll_until(lambda: pull.succeeded and not owner.transfers.active, owner, consumer)
    assert (pull.transport, owner.log) == (transport, ["ended"])
    assert (consumer.blocks[0] == owner.blocks[3]).all()


@pytest.mark.parametrize(("transport", "region", "held"), EXPORTS)
def test_an_abort_frees_nothing_until_the_copy_ends_and_then_everything(
    tmp_path, monkeypatch, transport, region, held
):
    owner, gate = Side(tmp_path, transport, BULK, region), Gate(monkeypatch, *held)
    outbox = owner.transfers.exports.outbox
    handles = owner.start_export([3], [4])
    poll_until(gate.reached.is_set, owner)

    owner.transfers.release("r")
    owner.transfers.poll()
    assert owner.log == []
    assert not (outbox and outbox.allocate(outbox.nbytes))

    gate.open()
    poll_until(lambda: not owner.transfers.active, owner)
    assert (handles, owner.log, list(tmp_path.iterdir())) == ([], ["ended"] * 2, [])
    assert not outbox or outbox.allocate(outbox.nbytes)


def test_closing_during_a_copy_leaves_no_segment(tmp_path):
    owner = Side(tmp_path, "shm", BULK)
    owner.start_export([3])
    owner.transfers.close()
    assert (owner.log, list(tmp_path.iterdir())) == (["ended"], [])


@pytest.mark.parametrize(
    ("transport", "region", "held"),
    [
        ("shm", HostRegion, (HostRegion, "copy_in")),
        ("inline", HostRegion, (HostRegion, "copy_in")),
        ("nixl", on_gpu, (GpuRegion, "copy_in")),
        ("nixl", HostRegion, (nixl.nixl_agent, "transfer")),  # within a host, this call copies
    ],
)
def test_a_pull_keeps_its_target_until_its_copy_ends(
    tmp_path, monkeypatch, transport, region, held
):
    owner, consumer = Side(tmp_path, transport, BULK), Side(tmp_path, transport, BULK, region)
    first = consumer.pull(owner, *owner.export([0]), [0])
    poll_until(lambda: first.succeeded, owner, consumer)
    gate = Gate(monkeypatch, *held)
    pull = consumer.pull(owner, *owner.export([3]), [1])
    poll_until(gate.reached.is_set, owner, consumer)

    consumer.now = 6
    consumer.transfers.link({}, list(owner.transfers.agents))
    poll_until(lambda: pull.error, consumer)
    assert consumer.log == ["settled"]

    gate.open()
    poll_until(lambda: consumer.log == ["settled"] * 2, consumer)


def test_a_poll_does_not_wait_for_the_sweep(tmp_path, monkeypatch):
    gate = Gate(monkeypatch, shm.SharedMemory, "sweep")
    side = Side(tmp_path, "shm")
    poll_until(gate.reached.is_set, side)
    gate.open()
    side.transfers._sweep.result()


def ending_a_holders_leases(tmp_path, count):
    leases = LeaseTable()
    for holder in range(count):
        leases.grant(str(holder), lambda: None)
    return partial(leases.end_all, "0")


def allocating_a_slot(tmp_path, count):
    pool = BufferPool(1 << 20)
    for _ in range(count):
        pool.allocate(100)
    return lambda: pool.free(pool.allocate(100))


def polling_open_pulls(tmp_path, count):
    transfers = Side(tmp_path, "inline").transfers
    for _ in range(count):
        transfers.pulls.detach([iter(lambda: None, True)])
    return transfers.poll


@pytest.mark.parametrize(
    "prepare",
    [ending_a_holders_leases, allocating_a_slot, polling_open_pulls],
)
def test_work_does_not_grow_with_what_else_is_held(tmp_path, prepare):
    few, many = (lines_run(prepare(tmp_path, count)) for count in (100, 1000))
    assert many == few


def test_a_poll_looks_at_a_bounded_number_of_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("epd.transfer.round_robin._PER_POLL", 4)  # a segment takes two descriptors
    side, work = Side(tmp_path, "shm", block=8), []
    side.sweep()
    for count in (10, 90):
        handles = [handle for _ in range(count) for handle in side.export([0])]
        work.append(lines_run(side.transfers.poll))
    assert work[0] == work[1]
    side.transfers.pulls.decline(handles, {})
    poll_until(lambda: len(side.transfers.leases) == 10, side)
    side.transfers.close()
