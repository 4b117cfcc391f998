"""A server with each source of drafts answers as one without, also across a resume."""

import pytest
from safetensors.torch import load_file, save_file

from epd.engine.speculation.costs import StepCosts
from epd.worker import speculation
from tests.support.adapters import check, serving, write_adapter
from tests.support.endpoint import at_once
from tests.support.local import DRAFTS, serve_locally
from tests.support.pictures import ask, noise
from tests.support.scrape import Scrape
from tests.support.tiny_mtp import with_mtp

pytestmark = pytest.mark.slow

FIELDS = {"seed": 3, "logprobs": True, "top_logprobs": 2, "repetition_penalty": 1.05}
SETTINGS = {"dtype": "float16", "reasoning_parser": "none"}
ALPHABET = {"regex": "(one [ab] two [cd] three [ef] FOUR [gh] 5678 [ij] and the End)+"}
SOURCES = {
    "n-grams": ("ngram", {"logit_bias": {"70": 30, "71": 28}}),
    "a grammar": ("ngram", {"structured_outputs": ALPHABET}),
    "a copy": ("auto", {}),
    "a draft layer": ("qwen3_5_mtp", {}),
}


@pytest.fixture
def free_drafts(monkeypatch):
    """So that a tiny model drafts, however slow the machine is."""
    monkeypatch.setattr(speculation, "_LEAST_COPY_BYTES", 1)
    monkeypatch.setattr(StepCosts, "least_chance", lambda self, drafts: 0.2)
    monkeypatch.setattr(StepCosts, "pass_pays", lambda self, gain: gain > 0)


def answer(server, messages, **fields):
    [choice] = server.chat(messages, 60, 1, **fields).choices
    return choice.message.content, choice.logprobs, choice.finish_reason


@pytest.mark.parametrize("source", SOURCES)
def test_with_recurrent_state_penalties_logprobs_a_stop_string_and_a_resume(
    models, tmp_path, free_drafts, source
):
    folder, (method, own) = models("qwen3_5").folder, SOURCES[source]
    if source == "a draft layer":
        folder = with_mtp(models("qwen3_5_moe"), tmp_path / "mtp", is_good=True)
    messages, fields = ask(noise(), "What is this?"), FIELDS | own
    with serve_locally(folder, "1EPD", **SETTINGS) as server:
        whole = answer(server, messages, **fields)
        stopping = fields | {"stop": whole[0][-12:-4]}
        expected = [whole, answer(server, messages, **stopping)]
        assert expected[1][2] == "stop"
    with serve_locally(folder, **SETTINGS, speculative_config={"method": method}) as server:
        worker = server.local["D0"]
        worker.compute.after = 5, worker.die
        assert at_once(lambda own: answer(server, messages, **own), [fields, stopping]) == expected
        assert server.local["D0"] is not worker
        scrape = Scrape(server)
    assert scrape("spec_decode_num_accepted_tokens_total") > 15
    assert (scrape("spec_decode_draft_model_bytes") > 0) == (method != "ngram")


def test_a_copy_drafts_for_an_adapter_beside_the_base_model(
    tiny, tiny_oracle, tmp_path, free_drafts
):
    adapter, messages = write_adapter(tiny_oracle, tmp_path), ask(noise(), "What is this?")
    oracles = {"own": adapter.oracle, str(tiny): tiny_oracle}
    with serve_locally(tiny, "1EPD", **serving(own=adapter), **DRAFTS) as server:
        at_once(lambda name: check(server, name, oracles[name], messages), list(oracles))
        scrape = Scrape(server)
    accepted = scrape("spec_decode_num_accepted_tokens_total")
    assert accepted > scrape("spec_decode_num_draft_tokens_total") / 3 > 0


def test_a_draft_layer_that_lacks_a_weight_is_left_out(models, tmp_path, caplog):
    folder = with_mtp(models("qwen3_5"), tmp_path / "mtp", is_good=False)
    weights = load_file(path := folder / "model.safetensors")
    del weights["mtp.norm.weight"]
    save_file(weights, path)
    with serve_locally(folder, "1EPD", **DRAFTS) as server:
        assert server.chat(ask(noise(), "?"), 3).usage.completion_tokens == 3
        assert Scrape(server)("spec_decode_draft_model_bytes") == 0
    assert "has no weight mtp.norm.weight" in caplog.text
