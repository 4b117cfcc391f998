"""Experts load in every published layout, and only the routed ones are read."""

from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.experts import Experts
from epd.layers.ranks import Ranks
from epd.models.hub import open_model
from tests.support.bare import Bare
from tests.support.oracle import Oracle
from tests.support.pictures import ask
from tests.support.tiny_qwen import write_qwen3_moe

pytestmark = pytest.mark.slow

MESSAGES = ask("Enough tokens that every expert gets some.")


def assert_transformers_logits(folder, oracle):
    bare, expected = Bare(open_model(str(folder))), oracle.model(**oracle.inputs(MESSAGES)).logits
    torch.testing.assert_close(bare.logits(bare.plan(MESSAGES)), expected[0], atol=1e-4, rtol=0)


def named(name, stack):
    """As Qwen3 is published: [out, in] matrices under each expert's number."""
    prefix, _, kind = name.rpartition(".")
    parts = {"down": stack}
    if kind == "gate_up_proj":
        parts = dict(zip(("gate", "up"), stack.chunk(2, dim=1), strict=True))
    return {
        f"{prefix}.{number}.{part}_proj.weight": matrix
        for part, matrices in parts.items()
        for number, matrix in enumerate(matrices)
    }


LAYOUTS = {
    "a name each": named,
    "stacked": lambda name, stack: {name: stack},  # as Qwen3.5 is published
    "stacked and transposed": lambda name, stack: {name: stack.mT},  # as Qwen3-VL is
}


@pytest.mark.parametrize("width", [48, 32, 64], ids=["oblong", "square gate_up", "square down"])
def test_every_layout_gives_transformers_logits(tmp_path, width):
    oracle = Oracle(write_qwen3_moe(tmp_path, moe_intermediate_size=width))
    state = {name: weight.clone() for name, weight in oracle.model.state_dict().items()}
    stacks = {name: state.pop(name) for name in list(state) if ".experts." in name}
    assert len(stacks) == 4
    for layout in LAYOUTS.values():
        weights = state | {n: w for each in stacks.items() for n, w in layout(*each).items()}
        (tmp_path / "model.safetensors").unlink()
        save_file(
            {n: w.contiguous().clone() for n, w in weights.items()}, tmp_path / "model.safetensors"
        )
        assert_transformers_logits(tmp_path, oracle)


@pytest.mark.parametrize(
    ("keys", "with_experts"),
    [
        ({"norm_topk_prob": True, "mlp_only_layers": [0, 2]}, [1, 3]),
        ({"norm_topk_prob": False, "decoder_sparse_step": 3}, [2]),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1], "num_experts_per_tok": 8}, [3]),
    ],
)
def test_dense_layers_lie_among_those_with_experts(tmp_path, keys, with_experts):
    folder = write_qwen3_moe(tmp_path, num_hidden_layers=4, **keys)
    layers = enumerate(open_model(str(folder)).decoder.layers)
    assert [n for n, layer in layers if isinstance(layer.feed_forward, Experts)] == with_experts
    assert_transformers_logits(folder, Oracle(folder))


@pytest.mark.parametrize("prompt", [[7], [7, 200], list(range(40))])
def test_a_step_runs_each_routed_expert_once_and_no_other(models, prompt):
    """Each expert's products are counted, and transformers' router says which are due."""
    model, calls = models("qwen3_moe"), Counter()

    class Counting(Kernels):
        made = 0

        def gated_linear(self, *weights, **options):
            number, linear = self.made, super().gated_linear(*weights, **options)
            self.made += 1
            return lambda x: calls.update([(number, len(x))]) or linear(x)

    config = model.oracle.model.config
    output = model.oracle.model(torch.tensor([prompt]), output_router_logits=True)
    rows = Counter(
        layer * config.num_experts + expert
        for layer, logits in enumerate(output.router_logits)
        for expert in logits.topk(config.num_experts_per_tok).indices.flatten().tolist()
    )
    kernels = Counting(torch.device("cpu"), torch.float32)
    runner = Runner(Decoder(model.family.decoder, model.family.weights(), kernels, Ranks()), 3)
    slices = runner.in_every_group(SequenceSlice(0, len(prompt), range(3)))
    runner.forward(StepInput(slices, prompt, [], [len(prompt) - 1]), None)
    assert calls == Counter(rows.items())
