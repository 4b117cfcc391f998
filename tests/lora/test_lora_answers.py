"""Each adapter answers as its merged model does in transformers, however the work is divided."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.adapters import PICTURE, TEXT, TOKENS, check, serving, write_adapter
from tests.support.endpoint import at_once, cached_tokens, wait_until
from tests.support.families import FAMILIES
from tests.support.local import serve_locally
from tests.support.oracle import Oracle
from tests.support.quantize import RECIPES, write_quantized

pytestmark = pytest.mark.slow


def cases_of(server, base, adapters, conversations=(TEXT, PICTURE)):
    oracles = {server.model: base} | {name: each.oracle for name, each in adapters.items()}
    cases = [(n, oracle, messages) for n, oracle in oracles.items() for messages in conversations]
    for _, oracle, messages in cases:
        oracle.greedy(messages, TOKENS)  # one at a time: transformers keeps state
    return cases


def check_together(server, cases):
    return at_once(lambda case: check(server, *case), cases)


def adapters_in(batch):
    return {chunk.sequence.request.job.prompt.lora for chunk in batch.chunks}


def test_the_adapters_answer_differently(tiny_oracle, adapters):
    oracles = [tiny_oracle, *(each.oracle for each in adapters.values())]
    firsts = sorted(oracle.logprobs(PICTURE, TOKENS)[0] for oracle in oracles)
    assert min(b - a for a, b in pairwise(firsts)) > 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_every_linear_layer_of_every_family_over_two_ranks(models, name, tmp_path):
    model = models(name)
    adapters = {"a": write_adapter(model.oracle, tmp_path)}
    topology, messages = ("1EPD", PICTURE) if model.family.has_tower else ("1PD", TEXT)
    with serve_locally(
        model.folder, topology, tensor_parallel_size=2, **serving(**adapters)
    ) as server:
        check_together(server, cases_of(server, model.oracle, adapters, [messages]))
    assert adapters["a"].oracle.logprobs(messages, TOKENS) != pytest.approx(
        model.oracle.logprobs(messages, TOKENS), abs=1e-2
    )


@pytest.mark.parametrize("recipe", ["fp8-block", "awq", "gptq-ordered", "mixed"])
def test_over_a_quantised_base_and_two_ranks(models, recipe, tmp_path):
    packed, twin = tmp_path / "packed", tmp_path / "twin"
    assert write_quantized(models("qwen2_5_vl").folder, packed, RECIPES[recipe], twin)
    adapters = {"a": write_adapter(base := Oracle(twin), tmp_path / "a")}
    with serve_locally(packed, "1EPD", tensor_parallel_size=2, **serving(**adapters)) as server:
        check_together(server, cases_of(server, base, adapters, [PICTURE]))


@pytest.mark.parametrize(("topology", "slots"), [("1EPD", 4), ("1EP1D", 1), ("2E1PD", 2)])
def test_a_batch_mixes_the_base_with_as_many_adapters_as_it_has_slots(
    tiny, tiny_oracle, adapters, topology, slots
):
    with serve_locally(tiny, topology, max_loras=slots, **serving(**adapters)) as server:
        cases = cases_of(server, tiny_oracle, adapters)
        decoder = next(worker for worker in server.local.values() if "D" in worker.info.role)
        with decoder.compute.shut():  # until all text requests are there
            texts = [case for case in cases if case[2] is TEXT]
            pool = ThreadPoolExecutor(1)
            answered = pool.submit(check_together, server, texts)
            requests = decoder.pipeline._engine._requests
            wait_until(lambda: sum(r.sequences[0].is_running for r in [*requests.values()]) == 5)
        answered.result()
        pool.shutdown()
        mixes = [adapters_in(batch) for batch in decoder.batches]
        assert max(len(mix - {None}) for mix in mixes) == slots
        assert max(map(len, mixes)) == slots + 1
        check_together(server, cases)


def test_a_prompt_that_waits_for_the_encoder_leaves_its_slot_to_others(tiny, adapters):
    whole, plain = adapters["whole"].oracle, adapters["plain"].oracle
    with (
        serve_locally(tiny, "1E1PD", max_loras=1, **serving(**adapters)) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        requests = server.local["PD0"].pipeline._engine._requests
        with server.local["E0"].compute.shut():
            older = pool.submit(check, server, "whole", whole, PICTURE)
            wait_until(lambda: any(r.sequences[0].is_running for r in [*requests.values()]))
            pool.submit(check, server, "plain", plain, TEXT).result(timeout=15)
        older.result()


def test_split_over_unequal_ranks_from_the_caches_and_after_kills(tiny, tiny_oracle, adapters):
    settings = {"roles": {"P": {"tensor_parallel_size": 2}}, "max_num_batched_tokens": 37}
    with serve_locally(tiny, max_loras=2, **settings, **serving(**adapters)) as server:
        cases = cases_of(server, tiny_oracle, adapters)
        # No KV passes between adapters. Embeddings do, unless an adapter touches the tower.
        encoded = {}
        for case in cases:
            completion = check(server, *case)
            assert cached_tokens(completion) < 16 * (case[2] is PICTURE) + 1
            encoded[case[0]] = bool(server.spans(completion, "encode"))
        assert [name for name in encoded if encoded[name]] == [server.model, "tower", "whole"]
        assert all(map(cached_tokens, check_together(server, cases)))

        old = dict(server.local)
        old["D0"].compute.after = (
            old["D0"].compute.passes + 4,
            lambda: [w.die() for w in old.values()],
        )
        check(server, "whole", adapters["whole"].oracle, PICTURE)
        assert all(server.local[name] is not worker for name, worker in old.items())
