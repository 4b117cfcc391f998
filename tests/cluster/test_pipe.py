import asyncio
import pickle
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from epd.cluster import pipe
from epd.errors import Preempted, WorkerLost
from epd.protocol.messages import Failed, Token

STEPS = [[Token("a", 0, 7, None, None)], [Token("b" * 1_000_000, 1, 8, "stop", None)] * 2]


def test_events_arrive_whole_and_in_order_until_the_worker_dies_in_mid_message():
    async def invite(path):
        ends.append(pipe.connect(path))
        folders.append((folder := Path(path).parent, folder.stat().st_mode & 0o777))
        return True

    def work():
        with ends[0] as end:
            sender = pipe.Sender(end)
            for events in [*STEPS, [Failed("a", Preempted("Full."))]]:
                sender.send(events)
            sender.flush()
            end.sendall(b"\x09" + bytes(9))

    async def listen():
        end = await pipe.offer(invite)
        working = asyncio.create_task(asyncio.to_thread(work))
        return [events async for events in pipe.receive(end)], await working

    ends, folders = [], []
    (*steps, [failed]), _ = asyncio.run(listen())
    assert steps == STEPS
    assert (type(failed.error), str(failed.error)) == (Preempted, "Full.")
    [(folder, mode)] = folders
    assert (mode, folder.exists()) == (0o700, False)


def test_there_is_none_from_another_host_or_under_a_long_folder(tmp_path, monkeypatch):
    async def invite(path):
        return pipe.connect(f"{path}-elsewhere") is not None

    assert asyncio.run(pipe.offer(invite)) is None
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert asyncio.run(pipe.offer(None)) is None


def test_events_that_fit_the_socket_need_no_thread(monkeypatch):
    monkeypatch.setattr(threading, "Thread", None)
    worker, gateway = socket.socketpair()
    with worker, gateway:
        pipe.Sender(worker).send(STEPS[0])
        assert pickle.loads(gateway.recv(4096)[8:]) == STEPS[0]


def test_the_worker_gives_up_only_on_a_backlog_that_is_both_large_and_stalled(monkeypatch):
    monkeypatch.setattr(pipe, "_MAX_BACKLOG_BYTES", 2_500_000)

    def send(*steps):
        worker, gateway = socket.socketpair()
        sender, now = pipe.Sender(worker, lambda: now), 0
        with worker:
            try:
                with gateway:
                    for now, events in steps:  # noqa: B007 - the clock reads it
                        sender.send(events)
            finally:
                sender.flush()

    small, large = STEPS
    send(*[(0, large)] * 5)
    send((0, large), (60, small), (600, small))
    with pytest.raises(WorkerLost, match="bytes of its events unread"):
        send(*[(0, large)] * 5, (60, small))
