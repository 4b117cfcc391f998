import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd.errors import ConfigError, HandoverError, LeaseExpired, TransferFailed
from epd.protocol.handles import Transports
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.extents import locate, pair
from tests.support.endpoint import wait_until
from tests.transfer.sides import BLOCK, Side

TRANSPORTS = ["nixl", "shm", "inline"]


def poll_until(condition, *sides):
    wait_until(lambda: [side.transfers.poll() for side in sides] and condition())


def settled(pull, *sides):
    poll_until(lambda: not pull.in_flight, *sides)
    return pull


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_pull_lands_the_blocks_and_ends_the_lease(tmp_path, transport):
    owner, consumer = Side(tmp_path, transport), Side(tmp_path, transport)
    expected = consumer.blocks.copy()
    expected[[7, 0, 1]] = owner.blocks[[2, 3, 6]]

    pull = consumer.pull(owner, *owner.export([5, 2, 3, 6]), [7, 0, 1], [(BLOCK, 3 * BLOCK)])
    poll_until(lambda: pull.succeeded and not len(owner.transfers.leases), owner, consumer)

    assert np.array_equal(consumer.blocks, expected)
    assert consumer.transfers.pulls.bytes == {transport: 3 * BLOCK}
    assert (owner.log, consumer.log, list(tmp_path.iterdir())) == (["ended"], ["settled"], [])


def test_the_resolver_takes_the_best_that_the_peer_can_pull(tmp_path):
    owner = Side(tmp_path, "auto")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    own, foreign = owner.transfers.transports, Side(elsewhere, "shm").transfers.transports
    for blocks, transports, transport in [
        ([0, 1], own, "nixl"),
        ([0], own, "inline"),
        ([0, 1], replace(own, nixl=False), "shm"),
        ([0, 1], foreign, "inline"),
        ([0, 1], Transports(), "inline"),
    ]:
        assert owner.export(blocks, transports=transports)[0].transport == transport
    assert not owner.transfers.exports.fallbacks


def test_without_nixl_shared_memory_is_used_and_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with caplog.at_level("INFO"):
        assert Side(tmp_path, "auto").export([0, 1])[0].transport == "shm"
    assert "uses shared memory" in caplog.text
    with pytest.raises(ConfigError, match="NIXL cannot be used"):
        Side(tmp_path, "nixl")


def test_a_full_ring_and_then_failing_shared_memory_fall_through_and_are_counted(tmp_path):
    (folder := tmp_path / "shm").mkdir()
    transfers, pool = Side(folder).transfers, BufferPool(100_000)
    transfers.register(pool.region)

    def transport():
        return (
            transfers.exports.buffer(60_000, "r", transfers.transports, pool).handle(0, 9).transport
        )

    assert [transport(), transport()] == ["nixl", "shm"]
    shutil.rmtree(folder)
    assert transport() == "inline"
    assert transfers.exports.fallbacks == {"nixl": 2, "shm": 1}
    transfers.release("r")
    assert transport() == "nixl"


def test_a_full_file_system_is_a_fallback_and_no_sigbus(tmp_path):
    program = f"""
import pathlib, time
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.transfers import Transfers
folder = pathlib.Path({str(tmp_path)!r})
transfers = Transfers("side", "shm", 5, time.monotonic, folder)
for size in (1 << 19, 1 << 20):
    buffer = transfers.exports.buffer(size, "r", transfers.transports, BufferPool(1))
    buffer.data[:] = 1
    print(buffer.handle(0, size).transport, len(list(folder.iterdir())))
"""
    mounted = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m none {tmp_path}"
    if subprocess.run([*mounted, mount], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    command = [*mounted, f'{mount} && exec "$0" -c "$1"', sys.executable, program]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["shm", "1", "inline", "1"]


def test_a_requests_tensors_share_one_segment_which_an_abort_removes(tmp_path):
    owner, consumer = Side(tmp_path, "shm"), Side(tmp_path, "shm")
    handles = owner.export([1], [4, 2])
    assert (
        [path.name for path in tmp_path.iterdir()] == [handles[0].segment] == [handles[1].segment]
    )
    owner.transfers.release("r")
    assert list(tmp_path.iterdir()) == []
    assert isinstance(settled(consumer.pull(owner, handles[0], [0]), consumer).error, LeaseExpired)


@pytest.mark.parametrize(
    "change",
    [
        {"segment": "../etc/passwd"},
        {"segment": "other"},
        {"segment_bytes": 1},
        {"offset": 1},
        {"domain": "x"},
    ],
)
def test_a_segments_name_and_size_are_checked_before_it_is_read(tmp_path, change):
    owner, consumer = Side(tmp_path, "shm"), Side(tmp_path, "shm")
    pull = consumer.pull(owner, replace(*owner.export([0]), **change), [0])
    assert isinstance(settled(pull, consumer).error, HandoverError)


def test_what_a_killed_process_left_is_swept_and_the_livings_is_not(tmp_path):
    program = (
        "import pathlib, sys; from epd.transfer.shm import SharedMemory; "
        "kept = SharedMemory(pathlib.Path(sys.argv[1])).create(10); print(flush=True); input()"
    )
    sweeper = Side(tmp_path, "shm")
    [own] = sweeper.export([0])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as process:
        process.stdout.readline()
        sweeper.sweep()
        assert len(list(tmp_path.iterdir())) == 2
        os.kill(process.pid, signal.SIGKILL)
    sweeper.now = 60
    sweeper.sweep()
    assert [path.name for path in tmp_path.iterdir()] == [own.segment]


def test_a_pull_of_memory_that_was_released_and_exported_again_fails(tmp_path):
    owner, consumer = Side(tmp_path), Side(tmp_path)
    [stale] = owner.export([0])
    owner.transfers.release("r")
    assert owner.export([0])[0].key_address == stale.key_address
    pull = settled(consumer.pull(owner, stale, [0]), owner, consumer)
    assert isinstance(pull.error, LeaseExpired)
    assert len(owner.transfers.leases) == 1


@pytest.mark.parametrize("transport", ["nixl", "shm"])
@pytest.mark.parametrize("own", [False, True])
def test_a_declined_handle_ends_its_lease(tmp_path, transport, own):
    owner = Side(tmp_path, transport)
    other = owner if own else Side(tmp_path, transport)
    other.transfers.pulls.decline(owner.export([0], [1]), owner.transfers.agents)
    poll_until(lambda: not len(owner.transfers.leases), owner, other)
    assert owner.log == ["ended"] * 2


def test_the_target_of_a_pull_that_timed_out_is_kept_until_its_read_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # so that a read needs the owner
    owner, consumer = Side(tmp_path), Side(tmp_path)
    pull = consumer.pull(owner, *owner.export([0]), [0])
    consumer.transfers.poll()
    consumer.now = 6
    assert consumer.transfers.poll()
    assert isinstance(pull.error, TransferFailed)
    assert consumer.log == []
    poll_until(lambda: consumer.log, owner, consumer)
    assert not pull.succeeded


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_handle_too_short_for_its_target_is_refused(tmp_path, transport):
    owner, consumer = Side(tmp_path, transport), Side(tmp_path, transport)
    pull = consumer.pull(owner, *owner.export([0]), [0, 1])
    assert isinstance(settled(pull, consumer).error, HandoverError)


EXTENTS = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 9)), max_size=6)


def addresses(extents):
    return [start + offset for start, length in extents for offset in range(length)]


@given(payload=EXTENTS, targets=EXTENTS, skip=st.integers(0, 20))
def test_copies_match_the_two_sides_byte_for_byte(payload, targets, skip):
    expected = list(zip(addresses(payload)[skip:], addresses(targets), strict=False))
    copies = locate(payload, pair([(skip, len(expected))], targets))
    assert [(a + i, b + i) for _, a, b, length in copies for i in range(length)] == expected


@given(st.lists(st.integers(-5, 400), max_size=40))
def test_a_rings_slots_never_overlap_and_all_come_back(steps):
    pool, held = BufferPool(1000), []
    for step in steps:
        if step <= 0 and held:
            pool.free(held.pop(step % len(held)))
        elif step > 0 and (slot := pool.allocate(step)):
            held.append(slot)
        taken = addresses(held)
        assert len(taken) == len(set(taken) & set(range(1000)))
    for slot in held:
        pool.free(slot)
    assert pool.allocate(1000) == (0, 1000)
