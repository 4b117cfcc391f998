"""A speculator whose decisions do not depend on the machine's speed."""

from epd.config_speculation import SpeculativeConfig
from epd.engine.speculation.copy_model import CopyModel
from epd.engine.speculation.mtp_model import MtpModel
from epd.engine.speculation.speculator import Speculator
from epd.layers.draft_copy import DraftCopy
from epd.layers.mtp import MtpLayer
from epd.layers.recorder import Recorder


def copy_model(runner):
    return CopyModel(DraftCopy(runner.decoder), runner)


def mtp_model(family):
    return lambda runner: MtpModel(MtpLayer(runner.decoder, family.weights(), 8))


class Simulated(Speculator):
    """A plain step takes 1. A draft's row and a pass of the model take what the test says."""

    def __init__(self, runner, model=copy_model, row=0.05, each_pass=0.2):
        model = model and model(runner)
        runner.decoder.recorder = Recorder(runner.decoder.program, 32)
        super().__init__(SpeculativeConfig(), runner, 8, 32, model, self.read_clock)
        self.row, self.each_pass = row, each_pass
        self.now = self.reads = self.counted = 0

    def read_clock(self):
        self.reads += 1
        self.now += self.each_pass * (self.reads % 2 == 0)  # it is read before and after a pass
        return self.now

    def count(self, chunks, seconds):
        simulated = 1 + self.row * sum(len(chunk.drafts) for chunk in chunks)
        self.now, self.counted = self.now + simulated, self.counted + 1
        super().count(chunks, simulated)
