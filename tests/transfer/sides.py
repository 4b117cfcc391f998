"""One end of a transfer, in the test's process or in a process of its own."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from epd.transfer.exports import Payload
from epd.transfer.pulls import Read
from epd.transfer.region import HostRegion
from epd.transfer.transfers import Transfers

BLOCK = 20_000


class Side:
    def __init__(self, folder, transport="nixl", block=BLOCK, region=HostRegion):
        self.now = 0.0
        self.transfers = Transfers("side", transport, 5, lambda: self.now, folder)
        self.blocks = np.random.default_rng().integers(0, 256, (8, block), np.uint8)
        self.region = region(self.blocks.reshape(-1), block)
        self.transfers.register(self.region)
        self.log = []

    def start_export(self, *block_lists, transports=None, holder="r"):
        """Returns a list that gets the handles once they are ready."""
        payloads = [
            Payload([(self.region, self.region.extents(blocks))], lambda: self.log.append("ended"))
            for blocks in block_lists
        ]
        transports, handles = transports or self.transfers.transports, []
        self.transfers.exports.start(payloads, holder, transports, handles.extend)
        return handles

    def export(self, *block_lists, **options):
        handles = self.start_export(*block_lists, **options)
        while not handles:
            self.transfers.poll()
            self.transfers.wait()
        return handles

    def sweep(self):
        self.transfers.poll()
        self.transfers._sweep.result()

    def pull(self, owner, handle, blocks, wanted=None):
        read = Read(handle, self.region, self.region.extents(blocks), wanted)
        agents = owner.transfers.agents
        return self.transfers.pulls.pull([read], agents, lambda _: self.log.append("settled"))


@contextmanager
def owner_process(block):
    """A process that exports each of its blocks, all of ones. It can be frozen and woken."""
    command = [sys.executable, "-m", __name__, str(block)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:

        def freeze():
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)

        try:
            handles, agents = pickle.load(child.stdout)
            transfers = SimpleNamespace(agents=agents)
            yield SimpleNamespace(handles=handles, transfers=transfers, freeze=freeze, child=child)
        finally:
            child.kill()


def _serve(block):
    side, parent = Side(Path(tempfile.gettempdir()), block=block), os.getppid()
    side.blocks[:] = 1
    handles = side.export(*([number] for number in range(8)))
    pickle.dump((handles, side.transfers.agents), sys.stdout.buffer)
    sys.stdout.flush()
    while os.getppid() == parent:
        side.transfers.poll()
        side.transfers.wait()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
