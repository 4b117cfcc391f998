"""What a GPU needs of a step with adapters: that it can be replayed, and that it never waits."""

import numpy as np
import pytest
import torch

from epd.engine.cuda_graphs import GraphConfig
from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.lora_slots import LoraSlots
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.adapter import read_adapter
from tests.support.gpu import record
from tests.support.interpreter import TritonKernels, interpreted, use_few_splits

CPU = torch.device("cpu")


@pytest.mark.slow
@interpreted
def test_a_graph_that_was_captured_without_adapters_replays_with_any(models, adapters, monkeypatch):
    """`record` fails on any value that passes to or from the host."""
    use_few_splits(monkeypatch)
    family = models("smolvlm").family
    a, b = (read_adapter(adapters[name].path, family, 16) for name in ("plain", "patterns"))

    def runner(kind, graphs=None):
        kernels, lora = kind(CPU, torch.float32), LoraSlots(2, 16, CPU, torch.float32)
        return Runner(Decoder(family.decoder, family.weights(), kernels, Ranks(), lora), 4, graphs)

    plain, replayed = (
        runner(Kernels),
        runner(TritonKernels, GraphConfig(record, [4], table_width=1)),
    )
    slices, rows = {"kv": [SequenceSlice(0, 1, [block]) for block in range(3)]}, [0, 1, 2]
    seen = []
    for slots, loads in [([0, -1, 1], {0: a, 1: b}), ([0, 0, -1], {0: b}), (None, {})]:
        by_row = slots and np.array(slots, np.float32)[:, None]
        step = StepInput(slices, [7] * 3, [], rows, lora_slots=by_row, lora_loads=loads)
        seen.append(expected := plain.forward(step, None))
        torch.testing.assert_close(replayed.forward(step, None), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(seen[1][0], seen[0][2])  # both have adapter `b`
    torch.testing.assert_close(seen[2][0], seen[0][1])  # both have none
    assert not torch.allclose(seen[0][0], seen[0][1], atol=1e-2)
