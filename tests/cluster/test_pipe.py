import asyncio
import tempfile
from pathlib import Path

from epd.cluster import pipe
from epd.errors import Preempted
from epd.protocol.messages import Failed, Token

STEPS = [[Token("a", 0, 7, None, None)], [Token("b" * 1_000_000, 1, 8, "stop", None)] * 2]


def test_events_arrive_whole_and_in_order_until_the_worker_dies_in_mid_message():
    async def invite(path):
        ends.append(pipe.connect(path))
        folders.append((folder := Path(path).parent, folder.stat().st_mode & 0o777))
        return True

    def work():
        with ends[0] as end:
            for events in [*STEPS, [Failed("a", Preempted("Full."))]]:
                pipe.send(end, events)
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
