"""What Gemma's windows, two-way images and shared KV mean for the work of prefill and decode."""

import json
import shutil
from collections import Counter

import pytest
import torch

from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from tests.support.endpoint import answer_of, at_once, cached_tokens
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow

WINDOW, BLOCK = 64, 16


def watch_peak(worker, group):
    """A list that gets the blocks that the group's pool holds, as each step starts."""
    held, pool = [], worker.pipeline._engine.cache.pools[group]
    worker.compute = lambda: held.append(pool.held)
    return held


# For one token, in float32: layers that store * KV heads * 2 * head size * 4.
@pytest.mark.parametrize(
    ("name", "windowed_bytes", "full_bytes"),
    [("gemma3", 2 * 2 * 256, 1 * 2 * 256), ("gemma4_e", 2 * 1 * 256, 1 * 1 * 512)],
)
def test_windowed_layers_hold_and_transfer_the_same_from_one_to_ten_windows(
    models, tmp_path, name, windowed_bytes, full_bytes
):
    folder = shutil.copytree(models(name).folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["sliding_window"] = WINDOW
    (folder / "config.json").write_text(json.dumps(config))
    with serve_locally(folder, "1P1D", max_num_batched_tokens=32) as server:
        for windows in (1, 2, 5, 10):
            prefill, decode = (watch_peak(server.local[id], "window") for id in ("P0", "D0"))
            prompt = [windows] * windows * WINDOW
            reply = server.post("/v1/completions", prompt=prompt, max_tokens=40, ignore_eos=True)
            trace = server.http.get(f"/cluster/requests/{reply.json()['id']}").json()
            [pulled] = [span["bytes"] for span in trace["spans"] if "bytes" in span]
            assert pulled == WINDOW * windowed_bytes + windows * WINDOW * full_bytes
            assert max(prefill) == min(windows * WINDOW, WINDOW + 32) // BLOCK
            assert max(decode) == WINDOW // BLOCK + 1
            server.assert_nothing_held()


def placeholders(model, ids):
    return {n for n, token in enumerate(ids) if token == model.oracle.tokenizer.image_token_id}


@pytest.mark.parametrize("budget", [20, 80], ids=["smaller than an image", "larger"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4_experts"])
def test_no_chunk_ends_inside_an_image(models, name, budget):
    model, pictures = models(name), (noise(1, (70, 100)), noise(2, (50, 50)))
    conversations = [ask("x" * lead, *pictures, "?") for lead in (0, 9, 30)]
    expected = [model.oracle.greedy(messages, 4) for messages in conversations]
    with serve_locally(model.folder, max_num_batched_tokens=budget) as server:
        assert at_once(lambda messages: server.answer(messages, 4), conversations) == expected
        chunks = [chunk for batch in server.local["P0"].batches for chunk in batch.chunks]
    assert len(chunks) > len(conversations)
    for chunk in chunks:
        assert not {chunk.end - 1, chunk.end} <= placeholders(model, chunk.sequence.tokens)
        assert chunk.length <= budget or chunk.length == len(
            placeholders(model, chunk.sequence.tokens[chunk.start : chunk.end])
        )


@pytest.mark.parametrize(
    ("name", "hits_inside"), [("gemma3", False), ("gemma4_unified", False), ("gemma4_e", True)]
)
def test_a_prefix_hit_ends_inside_an_image_only_if_that_is_causal(models, name, hits_inside):
    """The prompts part just after the image, so their last common block ends inside it."""
    model, picture = models(name), noise(1, (70, 100))
    lead = next(
        "x" * count
        for count in range(BLOCK, 2 * BLOCK)
        if max(placeholders(model, model.oracle.inputs(ask("x" * count, picture))["input_ids"][0]))
        % BLOCK
        == 4
    )
    first, second = ask(lead, picture, "One question?"), ask(lead, picture, "And another?")
    image = placeholders(model, model.oracle.greedy(second, 4).prompt_token_ids)
    with serve_locally(model.folder) as server:
        server.chat(first, 1)
        completion = server.chat(second, 4)
    assert answer_of(completion) == model.oracle.greedy(second, 4)
    border = max(image) if hits_inside else min(image)
    assert cached_tokens(completion) == border - border % BLOCK > 0


def test_layers_that_share_kv_store_none_and_run_only_for_the_sampled_row(models):
    class Counting(Kernels):
        def paged_attention(self, qkv, rotation, kv, batch, options):
            rows["storing" if options.stores else "sharing"] += len(qkv)
            return super().paged_attention(qkv, rotation, kv, batch, options)

    model, ids, rows = models("gemma4_e"), list(range(100)), Counter()
    kernels = Counting(torch.device("cpu"), torch.float32)
    runner = Runner(Decoder(model.family.decoder, model.family.weights(), kernels, Ranks()), 8)
    assert {name: pool.shape[2] for name, pool in runner.pools.items()} == {"window": 2, "kv": 1}

    for start, end, sampled in [(0, 60, []), (60, 100, [39])]:
        slices = runner.in_every_group(SequenceSlice(start, end - start, range(8)))
        logits = runner.forward(StepInput(slices, ids[start:end], [], sampled), None)
    assert rows == {"storing": 3 * 100, "sharing": 2 * 1}
    expected = model.oracle.model(torch.tensor([ids])).logits[0, -1:]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
