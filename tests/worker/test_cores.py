import subprocess
import sys

import torch

from epd.worker.cores import CoreShare

BUSY = """
import os, sys
file = open(sys.argv[1], "ab")
os.lockf(file.fileno(), os.F_LOCK, 1)
print(flush=True)
sys.stdin.read()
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
