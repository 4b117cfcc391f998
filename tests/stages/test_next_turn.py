"""A chat's next turn takes the KV of the last answer from decode, and answers as without it."""

import uuid

import pytest
from openai.types import Completion

from epd.protocol.messages import ExportPrefix, ImportPrefix, Release
from epd.router.answer_reuse import PullCosts
from tests.support.adapters import serving, write_adapter
from tests.support.endpoint import answer_of, cached_tokens, wait_until
from tests.support.local import DRAFTS, serve_locally
from tests.support.pictures import ask, noise, turn

pytestmark = pytest.mark.slow

QUESTION, FOLLOW_UP = list(range(40, 60)), list(range(70, 80))
ANSWER_TOKENS = 77
# The question and all of the answer but its last token fill six blocks. Prefill has the first.
FROM_DECODE, FROM_PREFILL = 96, 16
BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4


class Chat:
    """Two turns as token ids, since a tiny model's random tokens do not survive as text."""

    def __init__(self, server, **fields):
        server.router.reuse.costs = PullCosts()  # a tiny model soon learns that pulls do not pay
        self._server, self._fields = server, {"cache_salt": uuid.uuid4().hex, "seed": 3} | fields
        answers = self._complete(QUESTION, ANSWER_TOKENS).choices
        self._prompt = QUESTION + answers[-1].token_ids + FOLLOW_UP

    def go_on(self, same=lambda choice: choice, **fields):
        """The second turn. Every bit of it, or what `same` picks, must be as without a cache."""
        completion = self._complete(self._prompt, 8, **fields)
        afresh = self._complete(self._prompt, 8, **fields | {"cache_salt": uuid.uuid4().hex})
        assert cached_tokens(afresh) == 0
        assert list(map(same, completion.choices)) == list(map(same, afresh.choices))
        return completion

    def _complete(self, prompt, tokens, **fields):
        body = {"ignore_eos": True, "return_token_ids": True, **self._fields, **fields}
        body |= {"prompt": prompt, "max_tokens": tokens, "logprobs": 2}
        return Completion.model_validate(self._server.post("/v1/completions", **body).json())


def pulls_of_prefill(server, completion):
    spans = server.spans(completion, "pull_kv")
    return [span["bytes"] for span in spans if span["worker"].startswith("P")]


def interrupted(server, completion):
    events = server.http.get(f"/cluster/requests/{completion.id}").json()["events"]
    return any(event["name"] == "interrupted" for event in events)


def upon(worker, kind, action):
    """Call `action` just before the worker's next command of that kind."""

    def tamper(command):
        if isinstance(command, kind):
            worker.tamper = lambda command: command
            return action(command)
        return command

    worker.tamper = tamper


def evict(worker, keep):
    with worker.worker._changed:
        pool = worker.pipeline._engine.cache.pools["kv"]
        pool.release(pool.allocate(pool.available - keep))


@pytest.mark.parametrize("choices", [1, 3])
def test_prefill_pulls_only_the_blocks_of_the_answer(server, choices):
    completion = Chat(server, n=choices).go_on()
    assert cached_tokens(completion) == FROM_DECODE
    assert pulls_of_prefill(server, completion) == [5 * BLOCK_BYTES]


def test_what_prefill_has_evicted_comes_back_too(server):
    chat = Chat(server)
    server.assert_nothing_held()
    evict(server.local["P0"], keep=0)
    assert pulls_of_prefill(server, chat.go_on()) == [6 * BLOCK_BYTES]


def test_what_decode_has_evicted_is_computed(server):
    chat = Chat(server)
    evict(server.local["D0"], keep=0)
    assert cached_tokens(chat.go_on()) == FROM_PREFILL


def test_a_pull_whose_lease_has_ended_caches_nothing(server):
    """The blocks may hold another request's KV by then."""
    chat, decode = Chat(server), server.local["D0"]

    def end_lease(command):
        decode.submit([Release(command.request_id)])
        return command

    upon(server.local["P0"], ImportPrefix, end_lease)
    completion = chat.go_on()
    assert (cached_tokens(completion), interrupted(server, completion)) == (FROM_PREFILL, False)


def test_a_decoder_that_does_not_answer_is_not_waited_for(server):
    chat = Chat(server)
    upon(server.local["D0"], ExportPrefix, lambda command: None)
    completion = chat.go_on()
    assert (cached_tokens(completion), interrupted(server, completion)) == (FROM_PREFILL, False)


def test_no_pull_is_made_where_computing_was_measured_to_be_faster(server):
    chat = Chat(server)
    server.router.reuse.costs.token_seconds = 1e-6
    for _ in range(4):
        server.router.reuse.costs.note(80, 0.01)
    assert cached_tokens(chat.go_on()) == FROM_PREFILL


def test_the_answer_may_lie_on_another_decoder_which_may_die(tiny):
    with serve_locally(tiny, "1E1P2D", transport="shm", **DRAFTS) as server:
        assert cached_tokens(Chat(server, temperature=0).go_on()) == FROM_DECODE

        chat, before = Chat(server), dict(server.local)
        for decode in (before["D0"], before["D1"]):
            upon(decode, ExportPrefix, lambda command, decode=decode: decode.die())
        completion = chat.go_on()
        assert (cached_tokens(completion), interrupted(server, completion)) == (FROM_PREFILL, False)
        wait_until(lambda: server.local != before and len(server.router.registry.ready("D")) == 2)


def test_salts_and_adapters_keep_answers_apart(tiny, tiny_oracle, tmp_path, monkeypatch):
    adapter = write_adapter(tiny_oracle, tmp_path, seed=0, part="decoder")
    with serve_locally(tiny, **serving(tuned=adapter)) as server:
        # The workers must keep them apart, even where the router's hashes collide.
        monkeypatch.setattr("epd.router.affinity._number", lambda value: 0)
        assert cached_tokens(Chat(server, model="tuned").go_on()) == FROM_DECODE
        for seed, other in enumerate([{"model": "tuned"}, {"cache_salt": "another"}]):
            chat, commands = Chat(server, seed=seed), []
            server.local["D0"].commands = commands
            assert cached_tokens(chat.go_on(**other)) == 0
            assert any(isinstance(command, ExportPrefix) for command in commands)


def test_a_sliding_window_comes_along(models):
    with serve_locally(models("gemma3").folder) as server:
        assert len(server.local["P0"].pipeline._engine.cache.pools) == 2
        assert cached_tokens(Chat(server).go_on()) == FROM_DECODE


def test_prefill_may_have_more_ranks_than_decode(tiny):
    """Ranks sum in another order, so the logprobs' last bits differ."""
    with serve_locally(tiny, roles={"P": {"tensor_parallel_size": 2}}) as server:
        assert cached_tokens(Chat(server).go_on(lambda choice: choice.token_ids)) == FROM_DECODE


def test_recurrent_state_has_no_snapshot_in_an_answer(models):
    with serve_locally(models("qwen3_5").folder) as server:
        assert pulls_of_prefill(server, Chat(server, temperature=0).go_on()) == []


def test_a_turn_with_a_new_picture_keeps_the_positions(models):
    model, first = models("qwen2_5_vl"), ask(noise(1, (90, 40)), "What is this?")
    with serve_locally(model.folder) as server:
        said = server.chat(first, 60, structured_outputs={"regex": "[a-z]{99}"})
        second = [*first, turn("assistant", said.choices[0].message.content)]
        second.append(turn("user", "And this?", noise(2, (37, 61))))
        completion = server.chat(second, 8)
    assert cached_tokens(completion) == (said.usage.total_tokens - 1) // 16 * 16
    assert answer_of(completion) == model.oracle.greedy(second, 8)
