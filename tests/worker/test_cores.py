import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from epd.worker.cores import CoreShare

BUSY = """
import os, sys
file = open(sys.argv[1], "ab")
os.lockf(file.fileno(), os.F_LOCK, 1)
print(flush=True)
sys.stdin.read()
"""
DECODER = """
import pathlib, sys
from epd.worker.cores import CoreShare
share = CoreShare(pathlib.Path(sys.argv[1]), cores=2, decodes=True)
for line in sys.stdin:
    print(getattr(share, line.strip())(), flush=True)
"""


def test_a_busy_worker_takes_the_cores_that_the_others_leave(tmp_path, monkeypatch):
    threads = [1]
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    share = CoreShare(path := tmp_path / "cores", cores=8)
    share.take()
    share.leave()
    command = [sys.executable, "-c", BUSY, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        share.take()
        other.kill()
    share.take()
    assert threads == [1, 8, 4, 8]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_workers_with_one_thread_keep_off_a_busy_decoders_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    path, everywhere = tmp_path / "cores", os.sched_getaffinity(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", DECODER, path], **pipes) as decoder,
        ThreadPoolExecutor(1) as thread,
    ):

        def cpus_after(action, share):
            print(action, file=decoder.stdin, flush=True)
            decoder.stdout.readline()
            thread.submit(share.take).result()
            share.leave()
            return thread.submit(os.sched_getaffinity, 0).result()

        assert cpus_after("take", CoreShare(path, cores=8)) == everywhere
        assert cpus_after("take", CoreShare(path, cores=2, decodes=True)) == everywhere
        encoder = CoreShare(path, cores=2)
        assert cpus_after("take", encoder) == everywhere - {min(everywhere)}
        assert cpus_after("leave", encoder) == everywhere
