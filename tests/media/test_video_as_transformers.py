"""Sampling, timestamps, pixels, positions and tokens of clips are transformers'."""

from fractions import Fraction

import pytest
import torch

from tests.support.bare import Bare, levels, qwen_frames
from tests.support.clips import clip, video_part
from tests.support.local import serve_locally
from tests.support.pictures import ask
from tests.support.video_oracle import references

pytestmark = pytest.mark.slow

FAMILIES = [
    "smolvlm",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
]
CASES = {
    "by rate": ({"frames": 31, "size": (32, 32)}, {"fps": 2}),
    "by count": ({"frames": 130, "size": (32, 32)}, {"num_frames": 6}),
    "odd rate": ({"frames": 200, "size": (150, 86), "fps": Fraction(30000, 1001)}, {"fps": 1.1}),
    "long": ({"frames": 250, "size": (48, 100), "fps": 3}, {"fps": 0.2}),
}


@pytest.fixture(scope="module")
def cases(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for name, (making, _) in CASES.items():
        (folder / name).write_bytes(clip(**making))
    keys = [(family, name) for family in FAMILIES for name in CASES]
    made = references([(models(f).folder, folder / n, CASES[n][1], 16) for f, n in keys])
    return {
        key: (
            ask(video_part((folder / key[1]).read_bytes()), "What happens in this video?"),
            inputs,
        )
        for key, inputs in zip(keys, made, strict=True)
    }


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", FAMILIES)
def test_layout_pixels_and_positions(models, cases, family, case):
    model, (messages, expected) = models(family), cases[family, case]
    bare, processor = Bare(model.family), model.oracle.processor.image_processor
    plan = bare.plan(messages, **CASES[case][1])
    assert list(plan.prompt.token_ids) == expected["input_ids"][0].tolist()

    if family == "smolvlm":
        theirs = levels(expected["pixel_values"][0].permute(0, 2, 3, 1), processor)
    else:
        theirs = qwen_frames(
            expected["pixel_values_videos"], expected["video_grid_thw"][0], processor
        )
        ids, delta = model.oracle.model.model.get_rope_index(**expected)
        assert list(map(list, plan.params.mrope_position_ids)) == ids[:, 0].tolist()
        assert plan.params.mrope_position_deltas == delta.item()
    ours = torch.cat([part.pixels for part in bare.pixels(plan)])
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_through_the_split(models, cases, family):
    with serve_locally(models(family).folder, max_num_batched_tokens=37) as server:
        for case in ("by rate", "by count"):
            messages, expected = cases[family, case]
            options = {"mm_processor_kwargs": CASES[case][1], "logprobs": True}
            [choice] = server.chat(messages, 16, **options).choices
            assert choice.token_ids == expected["greedy"]
            inputs = {key: value for key, value in expected.items() if key != "greedy"}
            logits = models(family).oracle.model(**inputs).logits[0, -1]
            theirs = logits.log_softmax(dim=-1)[choice.token_ids[0]].item()
            assert choice.logprobs.content[0].logprob == pytest.approx(theirs, abs=2e-4)
