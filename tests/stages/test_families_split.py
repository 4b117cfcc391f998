"""Every family gives transformers' tokens, split and unsplit, on one rank and on several."""

from dataclasses import replace

import pytest

from epd.protocol.messages import Generate
from epd.protocol.prompt import blocks_for
from epd.stages.kv_exchange import KvExchange
from tests.support.endpoint import answer_of, at_once, cached_tokens, tokens_of
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise, turn

pytestmark = pytest.mark.slow

A, B = noise(1, (90, 40)), noise(2, (37, 61))
TEXT = ask("Only text, and more than one block of it.")
SEVERAL = [*ask(A, "What is this?"), turn("assistant", "Noise."), turn("user", "And", B, A, "?")]
CONVERSATIONS = [
    TEXT,
    ask(A, "What is this?"),
    ask(A, B, "Compare."),
    ask(B, A, "Compare."),
    SEVERAL,
]


def expected(model, conversations=CONVERSATIONS, tokens=16):
    return [model.oracle.greedy(messages, tokens) for messages in conversations]


def answers(server, conversations=CONVERSATIONS, tokens=16):
    return at_once(lambda messages: server.answer(messages, tokens), conversations)


@pytest.mark.parametrize("topology", ["1E1P1D", "1EPD"])
def test_p7_cold_and_warm_in_chunks(model, topology):
    assert len({tuple(answer.token_ids) for answer in expected(model)}) == len(CONVERSATIONS)
    with serve_locally(model.folder, topology, max_num_batched_tokens=37) as server:
        assert answers(server) == expected(model)
        assert answers(server) == expected(model)


def test_int8_is_near_float32_and_the_same_split_and_unsplit(model):
    def served(topology, **settings):
        with serve_locally(model.folder, topology, **settings) as server:
            choice = server.chat(CONVERSATIONS[1], 8, logprobs=True).choices[0]
        return choice.token_ids, choice.logprobs.content[0].logprob

    (split, rounded), (unsplit, _) = (served(t, quantization="int8") for t in ("1E1P1D", "1EPD"))
    assert split == unsplit
    assert 1e-5 < abs(rounded - served("1EPD")[1]) < 0.3


def test_decode_needs_the_delta_and_no_position_ids(qwen, monkeypatch):
    def with_params(**changes):
        def tamper(command):
            if isinstance(command, Generate):
                return replace(command, params=replace(command.params, **changes))
            return command

        with serve_locally(qwen.folder) as server:
            server.local["D0"].tamper = tamper
            return answers(server, [SEVERAL])

    assert with_params(mrope_position_ids=()) == expected(qwen, [SEVERAL])
    monkeypatch.setattr(KvExchange, "check", lambda *_: None)  # which would name the wrong delta
    assert with_params(mrope_position_deltas=0) != expected(qwen, [SEVERAL])


def test_p8_a_chunk_and_a_prefix_hit_may_end_inside_an_image_with_deep_stack_features(models):
    model = models("qwen3_vl")
    first, second = ask(A, "What is this?"), ask(A, "Something else.")
    with serve_locally(model.folder, max_num_batched_tokens=7) as server:
        assert server.answer(first) == model.oracle.greedy(first)
        prefill = server.local["P0"]
        [item] = next(c for c in prefill.commands if isinstance(c, Generate)).job.prompt.items
        pool = prefill.pipeline._engine.cache.pools["kv"]
        pool.release(pool.allocate(pool.available - 2))  # evicts all but the first two blocks

        completion = server.chat(second)
        assert item.spans[0].start < cached_tokens(completion) < item.spans[0].end
        assert answer_of(completion) == model.oracle.greedy(second)


def test_preemption_keeps_positions(qwen):
    conversations = [ask(noise(seed, (40, 40)), "?") for seed in range(4)]
    [group] = qwen.family.decoder.cache_groups
    block_bytes = 2 * len(group.layers) * group.spec.heads * group.spec.head_dim * 16 * 4
    prompt = qwen.oracle.inputs(conversations[0])["input_ids"].shape[1]
    blocks = 2 * blocks_for(prompt + 1) + 2  # the first two get in, and cannot both finish
    with serve_locally(qwen.folder, kv_cache_bytes=blocks * block_bytes) as server:
        with server.local["D0"].compute.shut():
            streams = [server.chat(m, 64, stream=True) for m in conversations[:2]]
        rest = answers(server, conversations[2:], 64)
        tokens = [tokens_of(stream) for stream in streams]
        assert server.router.preemptions
    assert tokens + [a.token_ids for a in rest] == [
        a.token_ids for a in expected(qwen, conversations, 64)
    ]


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "transport"),
    [
        ("qwen2_5_vl", 2, 2, "nixl"),
        ("qwen2_5_vl", 2, 1, "nixl"),
        ("qwen3_vl", 1, 2, "nixl"),
        ("qwen3_vl", 4, 2, "nixl"),
        ("llava_mistral", 1, 4, "nixl"),
        ("qwen2_vl", 4, 4, "shm"),
        ("smolvlm", 2, 4, "inline"),
    ],
)
def test_tensor_parallel_sizes_give_the_same_tokens(models, name, prefill, decode, transport):
    """The tiny models have two KV heads, so four ranks keep copies."""
    model = models(name)
    roles = {"P": {"tensor_parallel_size": prefill}, "D": {"tensor_parallel_size": decode}}
    with serve_locally(model.folder, roles=roles, transport=transport) as server:
        assert answers(server, tokens=8) == expected(model, tokens=8)
        warm = server.chat(SEVERAL, 8)
        assert [answer_of(warm)] == expected(model, [SEVERAL], 8)
        assert server.spans(warm, "pull_kv")[0]["transport"] == transport
        ranks = [
            (w["id"], w["rank"], w["world_size"]) for w in server.workers() if w["role"] == "D"
        ]
        assert ranks == [("D0", rank, decode) for rank in range(decode)]


def test_an_unsplit_worker_may_have_several_ranks(models):
    model = models("qwen3_vl")
    with serve_locally(model.folder, "1EPD", tensor_parallel_size=2) as server:
        assert answers(server, tokens=8) == expected(model, tokens=8)
