"""A server with each source of drafts answers as one without, also across a resume."""

import pytest

from epd.engine.speculation.costs import StepCosts
from epd.worker import speculation
from tests.support.endpoint import at_once
from tests.support.local import serve_locally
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
