"""No way of choosing tokens is lost at the hand-over from prefill to decode."""

import json
import re
import shutil

import pytest
import torch

from epd.protocol.messages import Encode, Generate
from tests.support.endpoint import at_once
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise

MESSAGES = ask(noise(3), "?", detail="low")
SEEDED = {"temperature": 1, "seed": 3}
FEATURES = [
    {"top_k": 5, "top_p": 0.8},
    {"min_p": 0.2},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.4},
    {"logit_bias": {"70": 4, "71": 4}},
    {"n": 3},
    {"n": 3, "stop": ["a", "e", "s", "t", "0", "1"]},
    {"n": 2, "stop_token_ids": list(range(0, 256, 4)), "min_tokens": 5},
    {"n": 2, "structured_outputs": {"regex": "[a-z]{3}-[0-9]{5}"}},
]


def tokens(completion):
    return [choice.token_ids for choice in completion.choices]


def sampled(server, fields):
    return tokens(server.chat(MESSAGES, 20, **SEEDED | fields))


@pytest.mark.parametrize(
    ("topology", "settings"),
    [
        ("1EPD", {}),
        ("1EP2D", {"tensor_parallel_size": 2}),
        ("1E1P1D", {"kv_cache_bytes": 5 * 8192}),
    ],
    ids=["unsplit", "ranks", "preempted"],
)
@pytest.mark.slow
def test_a_seeded_request_gives_the_same_tokens_in_every_topology_and_batch(
    server, tiny, topology, settings
):
    alone = [sampled(server, fields) for fields in FEATURES]
    assert len({str(each) for each in alone}) == len(FEATURES)
    with serve_locally(tiny, topology, **settings) as other:
        assert at_once(lambda fields: sampled(other, fields), FEATURES) == alone
        assert bool(other.router.preemptions) == ("kv_cache_bytes" in settings)


def test_h2_logprobs_are_transformers_from_the_first_token_on(server, tiny_oracle):
    choice = server.chat(MESSAGES, 6, logprobs=True, top_logprobs=3, **SEEDED).choices[0]
    inputs = dict(tiny_oracle.inputs(MESSAGES))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([choice.token_ids[:-1]])], 1)
    del inputs["attention_mask"]
    expected = tiny_oracle.model(**inputs).logits[0, -6:].log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-4
        )
    spelled = bytes(b for entry in choice.logprobs.content for b in entry.bytes).decode(
        errors="replace"
    )
    assert spelled == tiny_oracle.tokenizer.decode(choice.token_ids)


def test_h2_penalties_apply_to_the_first_token_and_count_it_afterwards(server, tiny_oracle):
    [expected] = tiny_oracle.generate(tiny_oracle.inputs(MESSAGES), 24, repetition_penalty=3.0)
    assert server.answer(MESSAGES, 24, repetition_penalty=3).token_ids == expected

    [top] = server.chat(MESSAGES, 1, logprobs=True, top_logprobs=1).choices[0].token_ids
    biased = {"logit_bias": {top: 100}}
    assert server.answer(MESSAGES, 3, **biased).token_ids == [top] * 3
    ended = server.chat(MESSAGES, 9, **biased, stop_token_ids=[top], min_tokens=2).choices[0]
    assert (ended.token_ids.index(top), ended.finish_reason) == (2, "stop")

    def second_token(**fields):
        """Only 70 and 71 can win, and the bias leaves their scores within the penalty."""
        return server.answer(
            MESSAGES, 2, logit_bias={70: 100 + min(gap, 0), 71: 100 - max(gap, 0)}, **fields
        ).token_ids

    inputs = dict(tiny_oracle.inputs(MESSAGES))
    scores = tiny_oracle.model(**inputs).logits[0, -1]
    gap = (scores[71] - scores[70]).item()
    first, _ = second_token()
    assert second_token(presence_penalty=2, frequency_penalty=2) == [first, 141 - first]
    assert second_token(presence_penalty=-2, frequency_penalty=-2) == [first, first]


def test_h3_choices_share_one_encode_one_prefill_and_one_pull(server):
    messages = ask(noise(), "?", detail="low")
    completion = server.chat(messages, 20, n=3, **SEEDED)
    assert [choice.index for choice in completion.choices] == [0, 1, 2]
    assert len(set(map(tuple, tokens(completion)))) == 3
    assert completion.usage.completion_tokens == 60
    names = [span["name"] for span in server.spans(completion)]
    assert [names.count(name) for name in ("encode", "prefill", "pull_kv")] == [1, 1, 1]
    assert (
        sum(isinstance(c, Encode | Generate) for w in server.local.values() for c in w.commands)
        == 3
    )
    assert (
        len({chunk.blocks.tables["kv"][0] for chunk in server.local["D0"].batches[0].chunks}) == 1
    )
    assert tokens(server.chat(messages, 20, **SEEDED)) == tokens(completion)[:1]


def test_streamed_choices_add_up_and_each_stops_by_itself(server):
    fields = {"n": 4, "stop": ["a", "e", "s", "t", "0", "1"], **SEEDED}
    whole, texts = server.chat(MESSAGES, 60, **fields).choices, [""] * 4
    for chunk in server.chat(MESSAGES, 60, stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in whole]
    assert len({len(choice.token_ids) for choice in whole}) > 1
    assert not re.search("[aest01]", "".join(texts))


def test_stop_strings_wait_for_min_tokens_and_can_be_kept(server):
    def text(**fields):
        form = {"structured_outputs": {"choice": ["one. two. three."]}}
        return server.chat(MESSAGES, **form, **fields).choices[0].message.content

    assert text(stop=["two", ". "]) == "one"
    assert text(stop=". ", min_tokens=6) == "one. two"
    assert text(stop="tw", include_stop_str_in_output=True) == "one. tw"


def test_special_tokens_are_shown_only_on_request(server):
    texts = [
        server.chat(MESSAGES, 1, logit_bias={256: 100}, skip_special_tokens=skip)
        .choices[0]
        .message.content
        for skip in (True, False)
    ]
    assert texts == ["", "<|im_start|>"]


def test_defaults_come_from_the_checkpoint(server, tiny, tmp_path):
    defaults = {"temperature": 0.7, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.3}
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 20}))
    with serve_locally(folder, "1EPD") as other:
        silent = tokens(other.chat(MESSAGES, None, None, seed=3))
        assert silent == sampled(server, defaults) != sampled(other, {"top_k": 0})
