"""Each source drafts where that pays, and changes no answer."""

import json
from functools import partial

import pytest
import torch
from llguidance import LLMatcher

from epd.engine.sampling.grammar import GrammarMatcher, Vocabulary
from epd.layers.draft_copy import draft_bytes
from epd.models.hub import open_model
from tests.engine.test_drafts import PROMPT, SETTINGS
from tests.support.cpu import threads
from tests.support.engines import Driver
from tests.support.speculators import Simulated, mtp_model
from tests.support.tiny_mtp import with_mtp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def good_mtp(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp") / "good"
    return open_model(str(with_mtp(models("qwen3_5_moe"), folder, is_good=True)))


def run(family, settings, tokens=60, choices=1, **options):
    driver = Driver(family, dtype=torch.float16, **options)
    driver.add("r", PROMPT, choices, max_tokens=tokens, **settings)
    driver.run()
    assert not driver.errors
    return driver


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen2_5_vl", "qwen3_5"])
def test_a_copy_leaves_tokens_and_logprobs_the_same_to_the_bit(models, name, kind):
    plain = run(models(name).family, SETTINGS[kind], choices=2)
    drafted = run(models(name).family, SETTINGS[kind], choices=2, speculator=Simulated)
    assert drafted.tokens == plain.tokens
    assert drafted.steps < plain.steps - 5


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [*((kind, None) for kind in SETTINGS), ("sampled", "int8"), ("sampled", "int4")],
)
def test_a_draft_layer_leaves_tokens_and_logprobs_the_same_to_the_bit(good_mtp, kind, quantization):
    answer = partial(run, good_mtp, SETTINGS[kind], choices=2, quantization=quantization)
    plain, drafted = answer(), answer(speculator=partial(Simulated, model=mtp_model(good_mtp)))
    assert drafted.tokens == plain.tokens
    assert drafted.steps < plain.steps - 20


def test_a_wrong_draft_costs_a_recurrent_model_no_second_pass(models):
    driver = run(models("qwen3_5").family, SETTINGS["sampled"], speculator=Simulated)
    counts = driver.engine.stats.counts["decode"]
    assert counts.accepted < counts.drafted
    assert driver.engine.speculator.counted == driver.steps - 2  # the prompt takes two


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_what_a_grammar_forces_is_drafted_and_accepted(models, name, runs_ahead):
    keys = ["the first of two keys", "which is followed by one more"]
    schema = {
        "type": "object",
        "properties": {key: {"enum": [1, 2]} for key in keys},
        "required": keys,
    }
    layout = {"whitespace_flexible": False}
    settings = SETTINGS["penalised"] | {
        "grammar": LLMatcher.grammar_from_json_schema(json.dumps(schema), layout)
    }

    def speculator(runner):
        own = Simulated(runner, model=None)
        own._clock = None if runs_ahead else own._clock
        return own

    plain = run(models(name).family, settings, 56)
    drafted = run(models(name).family, settings, 56, speculator=speculator, runs_ahead=runs_ahead)
    assert drafted.tokens == plain.tokens
    counts = drafted.engine.stats.counts["decode"]
    assert counts.drafted * 0.9 < counts.accepted > 30


def test_a_forced_token_that_the_model_lacks_is_no_draft(models):
    """It would fail the whole step, and not only its own request."""
    vocabulary = Vocabulary(models("qwen3").family.checkpoint, 257)
    [letter] = vocabulary.tokenizer.tokenize_str("a")
    matcher = GrammarMatcher(vocabulary, 'start: "aa" <[257]> "a"')
    assert matcher.forced([], []) == [letter, letter]


def test_the_threads_may_change_before_a_pass_of_the_copy(models):
    class Disturbed(Simulated):
        def improve(self, *arguments):
            with threads(2):
                super().improve(*arguments)

    drafted = run(models("qwen3").family, SETTINGS["greedy"], speculator=Disturbed)
    assert drafted.tokens == run(models("qwen3").family, SETTINGS["greedy"]).tokens


def test_a_step_has_at_most_three_drafts_once_the_worker_has_lost_cores(models):
    drafts = {1: [], 2: []}

    class Sharing(Simulated):
        def propose(self, states):
            self.threads = 2 if self.counted < 30 else 1
            with threads(self.threads):
                return super().propose(states)

        def count(self, chunks, seconds):
            drafts[self.threads] += [len(chunk.drafts) for chunk in chunks]
            with threads(self.threads):
                super().count(chunks, seconds)

    settings = {"temperature": 0, "logit_bias": {5: 100}}
    run(models("qwen3").family, settings, tokens=300, speculator=partial(Sharing, model=None))
    assert (max(drafts[2]), max(drafts[1])) == (7, 3)


@pytest.mark.parametrize(("name", "blocks"), [("qwen3", 6), ("qwen3_5", {"kv": 6, "state": 2})])
def test_a_pool_with_no_block_to_spare_is_enough(models, name, blocks):
    family, settings = models(name).family, SETTINGS["sampled"]
    drafted = run(family, settings, blocks=blocks, speculator=Simulated)
    assert drafted.tokens == run(family, settings, blocks=blocks).tokens


@pytest.mark.parametrize(("row", "each_pass"), [(1, 0.2), (0.05, 1), (1, 1)])
def test_drafts_that_cannot_pay_cost_at_most_three_percent(models, row, each_pass):
    speculator = partial(Simulated, row=row, each_pass=each_pass)
    driver = run(models("qwen3").family, {"seed": 1}, tokens=800, speculator=speculator)
    assert driver.engine.speculator.now < 1.03 * 800


def test_a_layer_that_drafts_badly_costs_short_answers_at_most_three_percent(models, tmp_path):
    family = open_model(str(with_mtp(models("qwen3_5"), tmp_path / "bad", is_good=False)))
    driver = Driver(family, speculator=partial(Simulated, model=mtp_model(family), row=0.2))
    for n in range(20):
        driver.add(str(n), PROMPT, max_tokens=31, seed=n)
        driver.run()
    assert driver.engine.speculator.reads  # it was tried
    assert driver.engine.speculator.now < 1.03 * 20 * 30


def test_a_model_with_experts_gets_no_copy(models):
    def size(name):
        return draft_bytes(Driver(models(name).family).engine.runner.decoder)

    assert (size("qwen3_5") > 0, size("qwen3_moe")) == (True, None)
