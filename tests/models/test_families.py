"""Every family's pixels, token layout, positions and logits are transformers'."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epd.errors import RequestError
from epd.kernels.reference import Kernels
from epd.kernels.select import tower_kernels
from epd.models.hub import open_model
from tests.support.bare import Bare, levels, qwen_frames
from tests.support.oracle import Oracle
from tests.support.pictures import ask, noise, turn
from tests.support.tiny import write_llava_next

pytestmark = pytest.mark.slow

TWO_IMAGES = [
    *ask("before", noise(1, (100, 30)), "between"),
    turn("assistant", "So."),
    turn("user", noise(2, (41, 77)), "after"),
]


@cache
def bare(model):
    return Bare(model.family)


def expected_pixels(model, inputs):
    processor = model.oracle.processor.image_processor
    if "image_grid_thw" in inputs:
        return qwen_frames(inputs["pixel_values"], inputs["image_grid_thw"][0], processor)[:1]
    return levels(inputs["pixel_values"][0].permute(0, 2, 3, 1), processor)


@settings(max_examples=25)
@given(size=st.tuples(st.integers(2, 400), st.integers(2, 400)))
@example(size=(1, 1))
@example(size=(3, 3))
@example(size=(20, 900))
def test_pixels_layout_and_the_encoders_token_count_follow_from_the_size(model, size):
    messages = ask(noise(0, size), "hi")
    expected, plan = model.oracle.inputs(messages), bare(model).plan(messages)
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()
    assert tuple(map(len, bare(model).embeddings(plan))) == plan.prompt.items[0].part_tokens

    ours = torch.cat([part.pixels for part in bare(model).pixels(plan)])
    theirs = expected_pixels(model, expected)
    if len(ours) < len(theirs):  # LLaVA's rows of tiles that are wholly unpadded are not made
        assert model.name.startswith("llava")
        assert all(any(torch.equal(tile, other) for other in theirs) for tile in ours)
    else:
        assert torch.equal(ours, theirs)


def test_logits_are_transformers(model):
    expected = model.oracle.model(**model.oracle.inputs(TWO_IMAGES)).logits[0]
    logits = bare(model).logits(bare(model).plan(TWO_IMAGES))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_packed_towers_agree_with_the_reference(model, dtype):
    packed = Bare(model.family, tower_kernels(torch.device("cpu"), dtype))
    plan = packed.plan(TWO_IMAGES)
    ours, expected = (torch.cat(list(b.embeddings(plan))).float() for b in (packed, bare(model)))
    assert (ours - expected).norm() / expected.norm() < 30 * torch.finfo(dtype).eps


def test_position_ids_and_delta_are_transformers(qwen):
    inputs, params = qwen.oracle.inputs(TWO_IMAGES), bare(qwen).plan(TWO_IMAGES).params
    ids, delta = qwen.oracle.model.model.get_rope_index(**inputs)
    assert list(map(list, params.mrope_position_ids)) == ids[:, 0].tolist()
    assert params.mrope_position_deltas == delta.item() < 0


def test_every_tensor_lives_on_the_workers_device(model):
    """The meta device stands in for a GPU: arithmetic that mixes it with the CPU raises."""
    on_meta = Bare(model.family, Kernels(torch.device("meta"), torch.bfloat16))
    assert on_meta.logits(on_meta.plan(TWO_IMAGES)).device.type == "meta"


@pytest.mark.parametrize("size", [(1, 1), (4000, 10), (20, 900)])
def test_low_detail_is_smolvlm_without_splitting(models, size):
    model, messages = models("smolvlm"), ask(noise(0, size), "hi", detail="low")
    expected, plan = model.oracle.inputs(messages), bare(model).plan(messages)
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()
    assert torch.equal(bare(model).pixels(plan)[0].pixels, expected_pixels(model, expected))


def test_m3_a_very_long_image_is_planned_or_refused_with_the_familys_limit(model):
    messages = ask(noise(0, (4000, 10)))
    if model.name.startswith("qwen"):
        with pytest.raises(RequestError, match=r"content\[0\].*200 times"):
            bare(model).plan(messages)
    else:
        plan = bare(model).plan(messages)
        assert list(plan.prompt.token_ids) == model.oracle.inputs(messages)["input_ids"][0].tolist()
        assert tuple(map(len, bare(model).embeddings(plan))) == plan.prompt.items[0].part_tokens


def test_m12_llava_at_its_published_geometry(tmp_path):
    folder = write_llava_next(tmp_path, side=336, patch=14)
    oracle, llava = Oracle(folder), Bare(open_model(str(folder)))
    for size in [(161, 184), (342, 304), (171, 152), (333, 296), (369, 328), (700, 840)]:
        inputs, plan = oracle.inputs(ask(noise(0, size))), llava.plan(ask(noise(0, size)))
        features = oracle.model.model.get_image_features(
            inputs["pixel_values"], inputs["image_sizes"]
        )
        embeddings = torch.cat(llava.embeddings(plan))
        assert sum(plan.prompt.items[0].part_tokens) == len(embeddings)
        torch.testing.assert_close(embeddings, features.pooler_output[0], atol=1e-4, rtol=0)


def test_a_pixel_budget_gives_transformers_layout(qwen):
    messages, size = ask(noise(0, (300, 200))), {"shortest_edge": 256, "longest_edge": 1000}
    expected = qwen.oracle.inputs(messages, size=size)["input_ids"][0].tolist()
    by_server = Bare(qwen.family, mm_processor_kwargs={"max_pixels": 1000}).plan(messages)
    assert list(by_server.prompt.token_ids) == expected
    assert (
        bare(qwen).plan(messages, size=size).prompt
        == by_server.prompt
        != bare(qwen).plan(messages).prompt
    )


def test_max_pixels_lowers_every_familys_token_count(model):
    messages = ask(noise(0, (300, 300)))
    small, full = bare(model).plan(messages, max_pixels=1200), bare(model).plan(messages)
    assert len(small.prompt.token_ids) < len(full.prompt.token_ids)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("size", [(64, 32), (70, 33), (3, 3)])
def test_without_resizing_grid_and_token_count_still_agree(models, name, size):
    model, messages = models(name), ask(noise(0, size))
    plan = bare(model).plan(messages, do_resize=False)
    assert tuple(map(len, bare(model).embeddings(plan))) == plan.prompt.items[0].part_tokens
    if name == "smolvlm" or size == (64, 32):  # Qwen's processor fails on the others
        expected = model.oracle.inputs(messages, do_resize=False)
        assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()


def test_an_option_that_means_nothing_to_the_family_is_refused(models):
    with pytest.raises(RequestError, match="no use for min_pixels"):
        bare(models("smolvlm")).plan(ask("hi"), min_pixels=5)
