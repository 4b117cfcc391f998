"""`epd.LLM` picks adapters, and stages that a program drives cannot mix them."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import epd
from epd.errors import EmbeddingMismatch, HandoverError, KvMismatch, ModelError, RequestError
from tests.support.adapters import PICTURE, TOKENS, serving, write_adapter
from tests.support.local import SETTINGS, deploy_locally

pytestmark = pytest.mark.slow

GREEDY = epd.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)


@pytest.fixture(scope="module")
def stages(tiny, adapters):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr("epd.llm.session.deploy", deploy_locally)
        kinds = {"1E": epd.MultimodalEncoder, "1P": epd.LLM, "1D": epd.LLM}
        yield [
            stack.enter_context(kind(tiny, topology=topology, **SETTINGS, **serving(**adapters)))
            for topology, kind in kinds.items()
        ]


def through_json(result, **changes):
    params = epd.DisaggregatedParams.from_json(result.disaggregated_params.to_json())
    return replace(result, disaggregated_params=replace(params, **changes))


def prefill(llm, encoded, lora=None):
    return llm.generate(through_json(encoded), GREEDY, request_type="context_only", lora=lora)


@pytest.mark.parametrize(
    ("encoder_lora", "prefill_lora", "name"),
    [("whole", None, "whole"), (None, "plain", "plain"), ("plain", "patterns", "patterns")],
)
def test_the_params_carry_the_adapter(stages, adapters, encoder_lora, prefill_lora, name):
    encoder, prefiller, decoder = stages
    context = prefill(prefiller, encoder.generate(PICTURE, lora=encoder_lora), prefill_lora)
    result = decoder.generate(through_json(context), GREEDY)
    assert result.token_ids == adapters[name].oracle.greedy(PICTURE, TOKENS).token_ids


@pytest.mark.parametrize("pair", [(None, "tower"), ("tower", "whole"), ("tower", "plain")])
def test_embeddings_of_another_tower_are_refused(stages, pair):
    encoder, prefiller, _ = stages
    encoded = encoder.generate(PICTURE, lora=pair[0])
    with pytest.raises(EmbeddingMismatch, match="LoRA adapter"):
        prefill(prefiller, encoded, pair[1])
    encoder.release(encoded)


def test_kv_of_another_adapter_is_refused(stages):
    encoder, prefiller, decoder = stages
    context = prefill(prefiller, encoder.generate(PICTURE), "plain")
    with pytest.raises(KvMismatch, match="LoRA adapter"):
        decoder.generate(context, GREEDY, lora="patterns")
    with pytest.raises(KvMismatch):  # by the KV's own digest
        decoder.generate(through_json(context, lora_digest=None), GREEDY)
    with pytest.raises(HandoverError, match="none with that content"):
        decoder.generate(through_json(context, lora_digest="0" * 32), GREEDY)
    with pytest.raises(RequestError, match="has no 'absent'"):
        decoder.generate(context, GREEDY, lora="absent")
    prefiller.release(context)


def test_a_module_that_a_worker_cannot_adapt_stops_the_start(stages, tiny, tiny_oracle, tmp_path):
    """The tower's table of positions has the shape of a linear layer's weight."""
    adapter = write_adapter(tiny_oracle, tmp_path)
    table = "model.vision_model.embeddings.position_embedding"
    outputs, inputs = tiny_oracle.model.get_submodule(table).weight.shape
    tensors = {"A": torch.ones(4, inputs), "B": torch.ones(outputs, 4)}
    named = {f"{table}.lora_{half}.weight": tensor for half, tensor in tensors.items()}
    save_file(named, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="position_embedding, which epd cannot adapt"):
        epd.MultimodalEncoder(tiny, **SETTINGS, **serving(a=adapter))
