"""Gemma's pixels, token layout and logits are transformers'."""

from fractions import Fraction
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from epd.errors import ConfigError, RequestError
from epd.kernels.reference import Kernels
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.hub import open_model
from epd.models.recipe import Clip, Size
from epd.protocol.media import MediaOptions
from tests.support.bare import Bare, levels
from tests.support.clips import clip, video_part
from tests.support.local import serve_locally
from tests.support.oracle import Oracle
from tests.support.pictures import ask, noise, turn
from tests.support.tiny_gemma import PATCH, POOL, VARIANTS, WRITERS
from tests.support.video_oracle import references

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
GEMMA4 = [name for name in WRITERS if name.startswith("gemma4")]
TWO_IMAGES = [
    *ask("before", noise(1, (100, 30)), "between"),
    turn("assistant", "So."),
    turn("user", noise(2, (41, 77)), "after"),
]
QUESTION = "What happens in this video?"
CLIPS = {
    "by default": ({"frames": 31, "size": (48, 32)}, {}),
    "minutes long": ({"frames": 250, "size": (48, 100), "fps": 2}, {"num_frames": 3}),
    "odd rate": (
        {"frames": 200, "size": (150, 86), "fps": Fraction(30000, 1001)},
        {"num_frames": 7},
    ),
}
PICTURES = {(1, 1): 70, (30, 400): 140, (333, 200): 70, (900, 4): 280, (64, 48): 1120}


@cache
def bare(model):
    return Bare(model.family)


def pixels_of(model, plan):
    return torch.cat([part.pixels for part in bare(model).pixels(plan)])


def pictures_of(values, positions):
    """Undo Gemma 4's padding and its cut into patches: [picture, height, width, 3]."""
    columns, rows = (positions[0].amax(dim=0) + 1).tolist()
    side = round((values.shape[2] / 3) ** 0.5)
    patches = values[:, : rows * columns].view(-1, rows, columns, side, side, 3)
    pixels = patches.transpose(2, 3).reshape(-1, rows * side, columns * side, 3)
    return (pixels * 255).round().to(torch.uint8)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e", "gemma4_unified"])
@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(4, 400), st.integers(4, 400)),
    budget=st.sampled_from([70, 140, 280, 560]),
)
@example(size=(2, 2), budget=70)
@example(size=(4, 900), budget=70)
@example(size=(900, 4), budget=140)
@example(size=(7 * PATCH * POOL, 10 * PATCH * POOL), budget=70)
@example(size=(300, 200), budget=1120)
def test_pixels_layout_and_the_encoders_token_count_follow_from_the_size(
    models, name, size, budget
):
    model, messages = models(name), ask(noise(0, size), "hi")
    options = {} if name == "gemma3" else {"max_soft_tokens": budget}
    expected, plan = model.oracle.inputs(messages, **options), bare(model).plan(messages, **options)
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()
    if budget <= 140:  # attention over the larger ones is most of this test's time
        assert tuple(map(len, bare(model).embeddings(plan))) == plan.prompt.items[0].part_tokens

    values, processor = expected["pixel_values"], model.oracle.processor.image_processor
    if name == "gemma3":
        theirs = levels(values.permute(0, 2, 3, 1), processor)
    else:
        theirs = pictures_of(values, expected["image_position_ids"])
    assert torch.equal(pixels_of(model, plan), theirs)


def test_low_detail_is_the_smallest_budget_and_others_are_refused(models):
    planner, picture = bare(models("gemma4_e")), noise(1, (70, 100))
    low = planner.plan(ask(picture, detail="low"), max_soft_tokens=280)
    assert low.prompt.items[0].part_tokens == (70,)
    with pytest.raises(RequestError, match=r"max_soft_tokens.*70, 140, 280, 560 or 1120"):
        planner.plan(ask(picture), max_soft_tokens=100)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_logits_of_the_other_forms_are_transformers(tmp_path, name):
    folder = VARIANTS[name](tmp_path)
    ours, oracle = Bare(open_model(str(folder))), Oracle(folder)
    messages = TWO_IMAGES if oracle.processor else ask("More than two windows of text. " * 3)
    expected = oracle.model(**oracle.inputs(messages)).logits[0]
    torch.testing.assert_close(ours.logits(ours.plan(messages)), expected, atol=1e-4, rtol=0)


def test_a_placeholder_that_the_model_writes_is_embedded_as_padding(models):
    model = models("gemma4_e")
    inputs, tokenizer = model.oracle.inputs(ask("Hi")), model.oracle.tokenizer
    written = tokenizer.image_token_id, tokenizer.audio_token_id
    with serve_locally(model.folder, "1PD") as server:
        for token in written:
            bias = {"sequence_bias": [[[token], 100.0]], "output_logits": True}
            theirs = model.oracle._generate(inputs, 3, return_dict_in_generate=True, **bias)
            ours = server.chat(ask("Hi"), 3, logit_bias={token: 100}, logprobs=True).choices[0]
            assert ours.token_ids == [token] * 3
            assert [entry.logprob for entry in ours.logprobs.content] == pytest.approx(
                torch.cat(theirs.logits).log_softmax(dim=-1)[:, token].tolist(), abs=2e-4
            )


def test_a_token_beyond_the_embedding_table_is_refused(tmp_path):
    """Gemma 3's text-only sizes have the tokenizer of the larger ones, and one row too few."""
    with serve_locally(VARIANTS["gemma3_text"](tmp_path), "1PD") as server:
        response = server.post("/v1/completions", prompt="a<image_soft_token>", max_tokens=2)
        assert response.status_code == 400
        assert "token ids run from 0 to" in response.json()["error"]["message"]
        assert server.chat(ask("a<image_soft_token>"), 2, response_format={"type": "json_object"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", WRITERS)
def test_the_packed_towers_agree_with_the_reference(models, name, dtype):
    model = models(name)
    packed = Bare(model.family, tower_kernels(CPU, dtype))
    plan = packed.plan(TWO_IMAGES)
    ours, expected = (torch.cat(list(b.embeddings(plan))).float() for b in (packed, bare(model)))
    assert (ours - expected).norm() / expected.norm() < 30 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", WRITERS)
def test_a_step_is_one_call_into_c(models, name):
    family = models(name).family
    decoder = Decoder(
        family.decoder, family.weights(), decoder_kernels(CPU, torch.float16), Ranks()
    )
    assert len(decoder.program.ops) == 1


def test_gemma_3_refuses_to_compute_in_float16(models):
    family = models("gemma3").family
    with pytest.raises(ConfigError, match="overflow in float16"):
        Decoder(family.decoder, family.weights(), Kernels(CPU, torch.float16), Ranks())


@pytest.fixture(scope="module")
def made(models, tmp_path_factory):
    """Each case's file, and what transformers makes of it with torchvision."""
    folder, cases = tmp_path_factory.mktemp("media"), {}
    for case, (making, options) in CLIPS.items():
        (path := folder / case).write_bytes(clip(**making))
        cases |= {(name, case): (models(name).folder, path, options, 0) for name in GEMMA4}
    for size, budget in PICTURES.items():
        (path := folder / f"{size}.png").write_bytes(noise(0, size))
        cases[size] = models("gemma4_unified").folder, path, {"max_soft_tokens": budget}, 0
    outputs = references(list(cases.values()))
    return {
        key: (cases[key][1].read_bytes(), each) for key, each in zip(cases, outputs, strict=True)
    }


@pytest.mark.parametrize("size", PICTURES)
def test_unified_has_the_pixels_of_its_torchvision_processor(models, made, size):
    model, (picture, expected) = models("gemma4_unified"), made[size]
    plan = bare(model).plan(ask(picture), max_soft_tokens=PICTURES[size])
    theirs = pictures_of(expected["pixel_values"], expected["image_position_ids"])
    assert torch.equal(pixels_of(model, plan), theirs)


@pytest.mark.parametrize("case", CLIPS)
@pytest.mark.parametrize("name", GEMMA4)
def test_a_clips_layout_and_pixels(models, made, name, case):
    model, (data, expected) = models(name), made[name, case]
    plan = bare(model).plan(ask(video_part(data), QUESTION), **CLIPS[case][1])
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()
    theirs = pictures_of(expected["pixel_values_videos"], expected["video_position_ids"])
    assert torch.equal(pixels_of(model, plan), theirs)


@pytest.mark.parametrize("name", GEMMA4)
def test_a_clips_tokens_and_logprobs_through_the_split(models, made, name):
    model, (data, expected) = models(name), made[name, "by default"]
    inputs = {key: value for key, value in expected.items() if key != "greedy"}
    theirs = model.oracle._generate(inputs, 8, output_logits=True, return_dict_in_generate=True)
    logprobs, tokens = torch.cat(theirs.logits).log_softmax(dim=-1).max(dim=-1)
    with serve_locally(model.folder, max_num_batched_tokens=100) as server:
        [ours] = server.chat(ask(video_part(data), QUESTION), 8, logprobs=True).choices
    assert ours.token_ids == tokens.tolist()
    assert [entry.logprob for entry in ours.logprobs.content] == pytest.approx(
        logprobs.tolist(), abs=2e-4
    )


@pytest.mark.parametrize("fps", [0.01, 0.7, 2, 25])
def test_frames_by_rate_are_transformers_and_a_short_clip_gives_all(models, fps):
    sample = models("gemma4_e").family.sample_frames
    video = Clip(Size(8, 8), [number / 25 for number in range(210)], 25)
    theirs = default_sample_indices_fn(VideoMetadata(210, fps=25), fps=fps)
    assert sample(video, MediaOptions(fps=fps)) == theirs.tolist()
    assert sample(video, MediaOptions(num_frames=300)) == list(range(210))
