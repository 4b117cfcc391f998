"""Every family gives transformers' tokens and logprobs, however the work is divided."""

import pytest

from tests.support.endpoint import at_once, cached_tokens
from tests.support.families import FAMILIES
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise, turn

pytestmark = pytest.mark.slow

TOKENS = 12
A, B = noise(1, (90, 40)), noise(2, (37, 61))
TEXT = [
    ask("Hi"),
    ask("Only text, but several blocks of it, and more than one step can take at once."),
]
PICTURES = [
    ask(A, "What is this?"),
    [*ask(A, "What is this?"), turn("assistant", "Noise."), turn("user", "And", B, A, "?")],
]


@pytest.fixture(params=FAMILIES)
def each(models, request):
    return models(request.param)


def conversations_for(model):
    return TEXT + PICTURES if model.family.has_tower else TEXT


def topology_for(model, topology):
    return topology if model.family.has_tower else topology.replace("1E1", "1").replace("E", "")


def check(model, server, messages):
    completion = server.chat(messages, TOKENS, logprobs=True)
    choice, expected = completion.choices[0], model.oracle.greedy(messages, TOKENS)
    assert completion.prompt_token_ids == expected.prompt_token_ids
    assert choice.token_ids == expected.token_ids
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(model.oracle.logprobs(messages, TOKENS), abs=2e-4)
    return completion


def check_all(model, server):
    for messages in (conversations := conversations_for(model)):
        model.oracle.greedy(messages, TOKENS)  # one at a time: transformers keeps state
    return at_once(lambda messages: check(model, server, messages), conversations)


def test_unsplit(each):
    with serve_locally(each.folder, topology_for(each, "1EPD")) as server:
        check_all(each, server)


def test_split_in_chunks_from_the_cache_and_after_a_kill(each):
    with serve_locally(
        each.folder, topology_for(each, "1E1P1D"), max_num_batched_tokens=37
    ) as server:
        check_all(each, server)
        assert all(map(cached_tokens, check_all(each, server)[1:]))

        decode = server.local["D0"]
        decode.compute.after = decode.compute.passes + 5, decode.die
        check(each, server, conversations_for(each)[-1])
        assert server.local["D0"] is not decode


def test_unequal_tensor_parallel_sizes(each):
    """The larger side alternates from one family to the next."""
    prefill, decode = (2, 1) if list(FAMILIES).index(each.name) % 2 else (1, 2)
    roles = {"P": {"tensor_parallel_size": prefill}, "D": {"tensor_parallel_size": decode}}
    with serve_locally(each.folder, topology_for(each, "1E1P1D"), roles=roles) as server:
        check_all(each, server)
