"""A quantised checkpoint answers as its dequantised twin does in transformers."""

from types import SimpleNamespace

import pytest
import torch

from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.quantized import Quantized
from epd.models.hub import open_model
from tests.support.bare import Bare
from tests.support.families import FAMILIES
from tests.support.local import serve_locally
from tests.support.oracle import Oracle
from tests.support.pictures import ask, noise
from tests.support.quantize import RECIPES, Gptq, ints, write_quantized

pytestmark = pytest.mark.slow

TOKENS = 8
TEXT = ask("Only text, but several blocks of it.")
PICTURE = ask(noise(1, (90, 40)), "What is this?")
SERVED = [
    ("qwen3_vl_moe", "fp8-block", "stacked"),  # as Qwen publishes it: [expert, in, out]
    ("qwen3_5_moe", "gptq-ordered", "apart"),
    ("qwen3_5", "gptq-8-ordered", "apart"),
    ("qwen3_moe", "awq", "apart"),
    ("gemma4_experts", "pack-channel-zeros", "stacked"),
    ("gemma4_e", "mixed", "apart"),
    ("smolvlm", "pack-ordered", "apart"),
    ("ministral3", "fp8-tensor", "apart"),
]


@pytest.fixture
def quantized(models, tmp_path):
    def write(family, recipe, **options):
        folder, twin = tmp_path / "quantized", tmp_path / "twin"
        own = RECIPES[recipe] if isinstance(recipe, str) else recipe
        modules = write_quantized(models(family).folder, folder, own, twin, **options)
        return SimpleNamespace(folder=folder, twin=twin, modules=modules)

    return write


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_format_is_read_to_the_bit_and_stays_packed(quantized, recipe):
    copy = quantized("qwen2", recipe)
    family, twin = open_model(str(copy.folder)), open_model(str(copy.twin)).weights()
    assert len(copy.modules) >= 13
    for module in map(family.rename, copy.modules):
        shape = twin.shape(f"{module}.weight")
        weight = family.weights().matrix(module, *shape).weight
        assert isinstance(weight, Quantized)
        assert torch.equal(weight.dequantize(), twin.read(f"{module}.weight", *shape)), module


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_logits_of_its_twin(quantized, family):
    """Towers, projectors, routers and heads are quantised too. The formats take turns."""
    copy = quantized(family, list(RECIPES)[list(FAMILIES).index(family) * 7 % len(RECIPES)])
    bare, oracle = (
        Bare(open_model(str(copy.folder)), NativeKernels(torch.float32)),
        Oracle(copy.twin),
    )
    messages = PICTURE if bare.family.has_tower else TEXT
    options = {"output_logits": True, "return_dict_in_generate": True}
    [[expected]] = oracle._generate(oracle.inputs(messages), 1, **options).logits
    assert len(copy.modules) >= 12
    torch.testing.assert_close(bare.logits(bare.plan(messages))[-1], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recipe", "experts"), SERVED)
def test_split_and_tensor_parallel_it_gives_its_twins_answer(quantized, family, recipe, experts):
    assert_served_as_its_twin(quantized(family, recipe, experts=experts), ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [False, True])
def test_a_share_may_start_inside_a_group(quantized, ordered):
    """Four ranks get 32 each of `o_proj`'s 128 inputs."""
    copy = quantized("qwen3", Gptq(ints(4, 64, zeros=True), ordered=ordered))
    assert "model.layers.0.self_attn.o_proj" in copy.modules
    assert_served_as_its_twin(copy, ranks=4)


def assert_served_as_its_twin(copy, ranks):
    oracle, sees = Oracle(copy.twin), open_model(str(copy.folder)).has_tower
    messages, topology = (PICTURE, "1E1P1D") if sees else (TEXT, "1P1D")
    roles = {"P": {"tensor_parallel_size": ranks}}
    with serve_locally(copy.folder, topology, roles=roles) as server:
        choice = server.chat(messages, TOKENS, logprobs=True).choices[0]
    assert choice.token_ids == oracle.greedy(messages, TOKENS).token_ids
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(oracle.logprobs(messages, TOKENS), abs=2e-4)
