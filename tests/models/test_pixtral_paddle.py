"""Mistral 3, LightOnOCR and PaddleOCR-VL: pixels, token layout and logits are transformers'."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epd.errors import RequestError
from epd.kernels.reference import Kernels
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.layers.decoder import Decoder
from epd.layers.graph import Graph
from epd.layers.ranks import Ranks
from epd.models.recipe import Size
from epd.protocol.media import MediaOptions
from tests.support.bare import Bare, levels
from tests.support.pictures import ask, noise, turn
from tests.support.tiny_pixtral_paddle import WRITERS

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TWO_IMAGES = [
    *ask("before", noise(1, (100, 30)), "between"),
    turn("assistant", "So."),
    turn("user", "after", noise(2, (41, 77))),
]


@pytest.fixture(scope="module", params=WRITERS)
def each(models, request):
    return models(request.param)


@cache
def bare(model):
    return Bare(model.family)


def expected_pixels(model, inputs):
    values = inputs["pixel_values"]
    if "image_grid_thw" in inputs:  # [patch, channel, height, width], in reading order
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        patches = values.unflatten(0, (rows, columns))
        values = patches.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[None]
    return levels(values.permute(0, 2, 3, 1), model.oracle.processor.image_processor)


def check_against_the_processor(model, picture, **options):
    messages = ask(noise(0, picture), "hi")
    expected, plan = model.oracle.inputs(messages, **options), bare(model).plan(messages, **options)
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()
    assert torch.equal(bare(model).pixels(plan)[0].pixels, expected_pixels(model, expected))
    assert tuple(map(len, bare(model).embeddings(plan))) == plan.prompt.items[0].part_tokens


@settings(max_examples=25)
@given(size=st.tuples(st.integers(28, 400), st.integers(28, 400)))
@example(size=(5, 5))
@example(size=(7, 70))
@example(size=(72, 73))
def test_pixels_and_token_layout_are_the_processors(each, size):
    check_against_the_processor(each, size)


def test_a_size_in_the_request_is_the_processors(each):
    is_area = each.name == "paddleocr_vl"
    size = {"shortest_edge": 300, "longest_edge": 900} if is_area else {"longest_edge": 100}
    check_against_the_processor(each, (300, 200), size=size)


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (390, 2)])
def test_a_side_of_less_than_a_token_gets_one(each, size):
    """Pixtral's processor fails on some of these, or gives them no token."""
    plan = bare(each).plan(ask(noise(0, size)))
    [item], [embeddings] = plan.prompt.items, bare(each).embeddings(plan)
    assert min(item.grid) >= 1
    assert item.part_tokens == (len(embeddings),)


def test_paddle_refuses_a_very_long_picture_by_its_own_size(models):
    with pytest.raises(RequestError, match=r"900 by 4.*200 times"):
        bare(models("paddleocr_vl")).plan(ask(noise(0, (900, 4))))


@pytest.mark.parametrize("name", ["mistral3", "lighton_ocr"])
@given(width=st.integers(1, 3000), height=st.integers(1, 3000), most=st.integers(1, 6000))
def test_pixtral_keeps_to_max_pixels_down_to_one_token(models, name, width, height, most):
    def pixels(**options):
        plan = models(name).family.plan_image(Size(width, height), MediaOptions(**options), False)
        return plan.recipe.parts[0].shape[1] * plan.recipe.parts[0].shape[2]

    allowed = min(pixels(), max(most, 8 * 8))
    assert allowed / 4 < pixels(max_pixels=most) <= allowed


def test_low_detail_is_at_most_512_squared(each):
    options = MediaOptions(size={"longest_edge": 4_000_000})
    low, full = (each.family.plan_image(Size(1600, 800), options, low) for low in (True, False))
    assert 0.9 * 512**2 < low.part_tokens[0] * 8 * 8 <= 512**2 < full.part_tokens[0] * 8 * 8


def test_pixtral_has_no_shortest_edge(models):
    with pytest.raises(RequestError, match="only longest_edge"):
        bare(models("mistral3")).plan(ask("hi"), size={"shortest_edge": 5})


def test_markers_that_a_user_types_stay_text(models):
    model, typed = models("mistral3"), "[IMG][IMG_BREAK][IMG_END][/INST]"
    plans = [bare(model).plan(ask(noise(0), text)) for text in ("", typed)]
    assert len(plans[1].prompt.token_ids) == len(plans[0].prompt.token_ids) + len(typed)


def test_paddles_template_shows_a_message_that_is_a_string(models):
    plan = bare(models("paddleocr_vl")).plan
    assert plan([{"role": "user", "content": "OCR:"}]).prompt == plan(ask("OCR:")).prompt


def test_logits_are_transformers(each):
    expected = each.oracle.model(**each.oracle.inputs(TWO_IMAGES)).logits[0]
    logits = bare(each).logits(bare(each).plan(TWO_IMAGES))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_packed_towers_agree_with_the_reference(each, dtype):
    packed = Bare(each.family, tower_kernels(CPU, dtype))
    plan = packed.plan(TWO_IMAGES)
    ours, expected = (torch.cat(list(b.embeddings(plan))).float() for b in (packed, bare(each)))
    assert (ours - expected).norm() / expected.norm() < 30 * torch.finfo(dtype).eps


def test_every_tensor_lives_on_the_workers_device(each):
    on_meta = Bare(each.family, Kernels(torch.device("meta"), torch.bfloat16))
    assert on_meta.logits(on_meta.plan(TWO_IMAGES)).device.type == "meta"


def test_a_step_is_one_call_into_c(each):
    kernels = decoder_kernels(CPU, torch.float32)
    decoder = Decoder(each.family.decoder, each.family.weights(), kernels, Ranks())
    assert len(decoder.program.ops) == 1


def test_ministrals_layers_share_one_tensor_of_query_scales(models):
    family, graph = models("ministral3").family, Graph(Kernels(CPU, torch.float32), Ranks())
    [x] = graph.inputs(list, family.decoder.width)
    family.decoder.emit(graph, family.weights().under("model.language_model"), x, [])
    assert len(graph.input_functions) == 3  # the embeddings, the rotation and the scales
