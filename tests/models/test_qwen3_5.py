"""Qwen3.5's recurrent state stays right as it is advanced, forked, cached, moved and rebuilt."""

import itertools
import shutil

import pytest
import torch
import transformers

from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.hub import open_model
from epd.models.recipe import Size
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import BLOCK_SIZE, blocks_for
from tests.support import tiny_qwen
from tests.support.bare import REFERENCE, Bare
from tests.support.endpoint import cached_tokens
from tests.support.local import serve_locally
from tests.support.oracle import Oracle
from tests.support.pictures import ask, noise, turn

pytestmark = pytest.mark.slow

SIZE = 64, 64  # of a picture that takes 64 tokens


@pytest.fixture(scope="module")
def qwen(models):
    return models("qwen3_5")


@pytest.fixture(scope="module", params=["1EPD", "1E1P1D"])
def server(qwen, request):
    with serve_locally(qwen.folder, request.param) as endpoint:
        yield endpoint


def check(qwen, server, messages, tokens=12, tolerance=2e-4, **fields):
    """Every choice has the logprobs that transformers gives to its tokens."""
    config = qwen.oracle.model.config
    placeholders = [config.image_token_id, config.video_token_id]  # transformers would count them
    bias = dict.fromkeys(placeholders, -100)
    completion = server.chat(messages, tokens, logprobs=True, logit_bias=bias, **fields)
    inputs = qwen.oracle.inputs(messages)
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    for choice in completion.choices:
        ids = torch.tensor([choice.token_ids])
        whole = {**inputs, "input_ids": torch.cat([inputs["input_ids"], ids], 1)}
        whole["attention_mask"] = torch.ones_like(whole["input_ids"])
        whole["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], ids * 0], 1)
        with torch.no_grad():
            logits = qwen.oracle.model(**whole).logits[0, -tokens - 1 : -1]
        expected = logits.log_softmax(dim=-1).gather(1, ids.T)[:, 0].tolist()
        logprobs = [entry.logprob for entry in choice.logprobs.content]
        assert logprobs == pytest.approx(expected, abs=tolerance)
        if not fields.get("temperature"):
            logits[:, placeholders] = -torch.inf
            assert choice.token_ids == logits.argmax(dim=-1).tolist()
    return completion


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "lengths", [[150], [1] * 20, [1, 2, 64, 1, 1, 65, 3]], ids=["chunked", "one step", "mixed"]
)
def test_both_forms_leave_transformers_state_and_logits(models, name, lengths):
    """transformers runs its chunked form, over all the tokens at once."""
    model, total = models(name), sum(lengths)
    ids = torch.randint(256, (total,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model.oracle.model(input_ids=ids[None], use_cache=True)

    decoder = Decoder(model.family.decoder, model.family.weights(), REFERENCE, Ranks())
    runner, logits, start = Runner(decoder, blocks := blocks_for(total)), [], 0
    runner.pools["state"].fill_(torch.nan)  # a new sequence must not read what its block held
    for piece in ids.split(lengths):
        slices = runner.in_every_group(SequenceSlice(start, len(piece), range(blocks)))
        logits.append(
            runner.forward(StepInput(slices, piece.tolist(), [], range(len(piece))), None)
        )
        start += len(piece)
    torch.testing.assert_close(torch.cat(logits), expected.logits[0], atol=2e-4, rtol=0)

    theirs = expected.past_key_values.get_recurrent_state(0, state_idx=0)[0]
    state = runner.pools["state"][0, :, 0]  # of the first layer: [key_head, size]
    matrices = state[:, : theirs.numel() // len(state)].reshape(theirs.shape)
    torch.testing.assert_close(matrices, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("question", ["Short?", "This fills a block."])
def test_each_choice_goes_on_from_its_own_copy_of_the_state(qwen, server, question):
    messages = ask(noise(None, SIZE), question)
    for _ in ("computed", "from the cache"):
        completion = check(qwen, server, messages, n=3, temperature=1, seed=1)
        assert len({tuple(choice.token_ids) for choice in completion.choices}) == 3
    assert cached_tokens(completion)


def test_a_second_question_about_a_picture_hits_the_cache(qwen, server):
    picture = noise(None, SIZE)
    first = check(qwen, server, ask(picture, "What is in this picture, and what is it made of?"))
    second = check(qwen, server, ask(picture, "Count the colours that you see, one by one."))
    [item] = Bare(qwen.family).plan(ask(picture)).prompt.items
    assert cached_tokens(first) == 0
    assert cached_tokens(second) == item.spans[-1].end // BLOCK_SIZE * BLOCK_SIZE > 0


def test_the_next_turn_hits_the_cache_though_the_template_drops_the_thought(qwen, server):
    """The prompts' lengths put the opened thought at every place in a block."""
    for padding in range(0, BLOCK_SIZE, 3):
        messages = ask(noise(None, SIZE), "Tell me about it at some length" + "." * padding)
        first = server.chat(messages, 2).prompt_token_ids
        reply = turn("assistant", "Let me see.\n</think>\n\nIt is noise.")
        second = check(qwen, server, [*messages, reply, turn("user", "Why?")], tokens=4)
        assert second.prompt_token_ids[: len(first)] != first
        assert len(first) - 2 * BLOCK_SIZE < cached_tokens(second) < len(first)


@pytest.mark.parametrize(
    ("transport", "prefill", "decode"), [("nixl", 4, 2), ("shm", 1, 4), ("inline", 2, 1)]
)
def test_the_state_travels_with_the_kv(qwen, transport, prefill, decode):
    """Four ranks keep copies of the two KV heads, but each has a state head of its own."""
    roles = {"P": {"tensor_parallel_size": prefill}, "D": {"tensor_parallel_size": decode}}
    state, kv = (group.block_bytes(1, 4) for group in qwen.family.decoder.cache_groups)
    messages = ask(noise(None, SIZE), "?")
    with serve_locally(qwen.folder, roles=roles, transport=transport) as server:
        cold, warm = (check(qwen, server, messages, tokens=6) for _ in range(2))
        [first], [second] = (server.spans(each, "pull_kv") for each in (cold, warm))
    assert first["transport"] == second["transport"] == transport
    copies = max(decode // 2, 1)
    assert first["bytes"] == state + copies * kv * blocks_for(cold.usage.prompt_tokens)
    assert second["bytes"] == state + copies * kv


def test_a_float32_state_travels_beside_16_bit_kv(qwen):
    with serve_locally(qwen.folder, dtype="float16") as server:
        check(qwen, server, ask(noise(1, SIZE), "?"), tolerance=0.1, temperature=1, seed=1)


@pytest.mark.parametrize("topology", ["1EPD", "1E1P1D"])
def test_a_preempted_sequence_rebuilds_its_state(qwen, topology):
    """The pool has a state for each of the three choices, but KV for only two whole answers."""
    state, kv = (group.block_bytes(1, 4) for group in qwen.family.decoder.cache_groups)
    settings = {"kv_cache_bytes": 14 * kv + 6 * state, "max_num_seqs": 3}
    with serve_locally(qwen.folder, topology, **settings) as server:
        check(qwen, server, ask(noise(1, (40, 40)), "?"), 72, n=3, temperature=1, seed=1)
        assert server.router.preemptions


@pytest.mark.parametrize("topology", ["1EPD", "1E1P1D"])
def test_more_choices_than_the_pool_has_states_all_finish(qwen, topology):
    state, kv = (group.block_bytes(1, 4) for group in qwen.family.decoder.cache_groups)
    with serve_locally(qwen.folder, topology, kv_cache_bytes=10 * kv + 3 * state) as server:
        check(qwen, server, ask(noise(1, (40, 40)), "?"), n=6, temperature=1, seed=1)


@pytest.mark.parametrize("experts", [False, True])
def test_the_text_only_architectures_give_transformers_answer(tmp_path, experts):
    folder, messages = tiny_qwen.write_qwen3_5_text(tmp_path, experts), ask("Only text. " * 5)
    with serve_locally(folder, "1P1D") as server:
        assert server.answer(messages, 8) == Oracle(folder).greedy(messages, 8)


def test_planned_token_counts_are_the_processors_at_the_published_geometry(qwen, tmp_path):
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    geometry = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
    for filename in ("preprocessor_config.json", "video_preprocessor_config.json"):
        tiny_qwen.edit(folder / filename, geometry)
    tiny_qwen.edit(folder / "config.json", {"patch_size": 16}, "vision_config")
    family = open_model(str(folder))
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    sides = [31, 32, 47, 48, 49, 80, 255, 256, 257, 720, 1080, 1920, 4080, 4096, 4112, 6000]
    for size in itertools.starmap(Size, itertools.product(sides, sides)):
        patches = processor.get_number_of_image_patches(size.height, size.width, {})
        assert family.plan_image(size, MediaOptions(), False).part_tokens == (patches // 4,)
