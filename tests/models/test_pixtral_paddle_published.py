"""Mistral 3, LightOnOCR and PaddleOCR-VL load as they are published, or are refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral

from epd.errors import ModelError
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.checkpoint import Checkpoint
from epd.models.hub import open_model
from epd.models.recipe import Size
from epd.models.registry import family_class
from epd.protocol.media import MediaOptions

PIXTRAL = {"model_type": "pixtral", "head_dim": 64, "image_size": 1540, "patch_size": 14}
PIXTRAL_IMAGES = {"patch_size": 14, "size": {"longest_edge": 1540}}
MISTRAL = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None, "vocab_size": 131072}
MINISTRAL = MISTRAL | {
    "model_type": "ministral3",
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def shape(layers, width, inner):
    return {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}


def pixtral_with(text, architecture="Mistral3", activation="silu", **more):
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": PIXTRAL | {"hidden_act": activation, "rope_theta": 1e4},
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        **more,
    }


SMALL = MISTRAL | shape(40, 5120, 32768) | {"model_type": "mistral", "rope_theta": 1e9}
QWEN3 = {"model_type": "qwen3", "num_attention_heads": 16, "num_key_value_heads": 8}
PADDLE = {
    "architectures": ["PaddleOCRVLForConditionalGeneration"],
    "model_type": "paddleocr_vl",
    **shape(18, 1024, 3072),
    "compression_ratio": 1.0,
    "rope_scaling": {"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
    "rope_theta": 500000,
    "rope_is_neox_style": True,
    "tie_word_embeddings": False,
    "use_3d_rope": True,
    "use_bias": False,
    "weight_share_add_bias": True,
    "vision_config": {"model_type": "paddleocr_vl", "temporal_patch_size": 2, "image_size": 384},
}
PADDLE_IMAGES = {"min_pixels": 112896, "max_pixels": 1003520, "temporal_patch_size": 1}
UNTIED = {"tie_word_embeddings": False}
# The config, its image processor's, and billions of parameters.
PUBLISHED = {
    "Mistral Small 3.1": (pixtral_with(SMALL, activation="gelu", **UNTIED), PIXTRAL_IMAGES, 24.0),
    "Ministral 3 3B": (pixtral_with(MINISTRAL | shape(26, 3072, 9216)), PIXTRAL_IMAGES, 3.8),
    "Ministral 3 8B": (
        pixtral_with(MINISTRAL | shape(34, 4096, 14336), **UNTIED),
        PIXTRAL_IMAGES,
        8.9,
    ),
    "LightOnOCR": (
        pixtral_with(QWEN3 | shape(28, 1024, 3072) | {"rope_theta": 1e6}, "LightOnOCR"),
        PIXTRAL_IMAGES,
        1.0,
    ),
    "PaddleOCR-VL": (PADDLE, PADDLE_IMAGES, 0.9),
}
# By the first word of the architecture: starts of transformers' names, and of the published ones.
SPELLINGS = {
    "Mistral3": {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    },
    "LightOnOCR": {
        "model.vision_tower.": "model.vision_encoder.",
        "model.multi_modal_projector.": "model.vision_projection.",
    },
    "PaddleOCRVL": {
        "model.language_model.": "model.",
        "model.visual.": "visual.",
        "model.projector.": "mlp_AR.",
    },
}


def published(folder, name):
    config, images, _ = PUBLISHED[name]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return family_class(checkpoint := Checkpoint(name, folder))(checkpoint)


def as_published(name, config):
    starts = SPELLINGS[config["architectures"][0].removesuffix("ForConditionalGeneration")]
    start = next((start for start in starts if name.startswith(start)), None)
    return starts[start] + name.removeprefix(start) if start else name


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_weight_is_read_under_either_name(tmp_path, name):
    family, (given, _, billions) = published(tmp_path, name), PUBLISHED[name]
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    is_tied = given.get("tie_word_embeddings", True)
    theirs, read = dict(model.named_parameters(remove_duplicate=is_tied)), set()
    readers = {as_published(n, given): lambda n=n: read.add(n) or theirs[n] for n in theirs}
    weights, kernels = family.weights(readers), Kernels(torch.device("meta"), torch.bfloat16)
    family.load_tower(weights, kernels)
    Decoder(family.decoder, weights, kernels, Ranks())

    assert read == theirs.keys() == family.weights(theirs).readers.keys()
    assert round(sum(weight.numel() for weight in theirs.values()) / 1e9, 1) == billions
    rope = family.decoder.layers[0].mixer.rope
    expected = type(model.model.language_model.rotary_emb)(config.text_config)
    torch.testing.assert_close(rope.frequencies(), expected.inv_freq, rtol=1e-6, atol=0)
    assert rope.attention_factor == expected.attention_scaling


@pytest.mark.parametrize("name", ["Ministral 3 3B", "LightOnOCR", "PaddleOCR-VL"])
def test_sizes_are_the_processors_at_the_published_geometry(tmp_path, name):
    def expected(width, height):
        if name == "PaddleOCR-VL":
            return smart_resize(height, width, 28, 112896, 1003520)
        picture = torch.empty(3, height, width, device="meta")
        step = 14 if name == "LightOnOCR" else 28
        return pixtral.get_resize_output_image_size(picture, 1540, step, "channels_first")

    family, sides = published(tmp_path, name), [*range(1, 60, 3), *range(61, 5000, 113), 1540, 1541]
    for size in (Size(w, h) for w in sides for h in sides if max(w, h) <= 100 * min(w, h)):
        height, width = expected(*size)
        if min(height, width) >= 28:  # otherwise the processor leaves the picture no token
            plan = family.plan_image(size, MediaOptions(), low_detail=False)
            assert plan.recipe.parts[0].shape == (1, height, width, 3)
            assert plan.part_tokens == ((height // 28) * (width // 28),)


@pytest.mark.parametrize(
    ("name", "place", "key", "value"),
    [
        ("mistral3", "config", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("mistral3", "config", "projector_hidden_act", "silu"),
        ("mistral3", "config", "multimodal_projector_bias", True),
        ("mistral3", "config", "vision_feature_layer", [-1, -2]),
        ("mistral3", "config.text_config", "model_type", "mistral4"),
        ("mistral3", "config.text_config", "hidden_act", "gelu"),
        ("mistral3", "config.text_config", "layer_types", ["full_attention"] * 2),
        ("mistral3", "config.text_config.rope_parameters", "llama_4_scaling_beta", 0.1),
        ("mistral3", "config.vision_config", "model_type", "siglip_vision_model"),
        ("mistral3", "config.vision_config", "hidden_act", "relu"),
        ("mistral3", "config.vision_config", "num_channels", 1),
        ("mistral3", "config.vision_config", "head_dim", 8),
        ("mistral3", "config.vision_config.rope_parameters", "rope_type", "yarn"),
        ("mistral3", "processor_config", "patch_size", 8),
        ("mistral3", "processor_config", "spatial_merge_size", 1),
        ("mistral3", "processor_config", "image_break_token", "[BREAK]"),
        ("mistral3", "preprocessor_config", "size", {"height": 64, "width": 32}),
        ("mistral3", "preprocessor_config", "do_resize", False),
        ("mistral3", "preprocessor_config", "do_center_crop", True),
        ("ministral3", "config.text_config.rope_parameters", "llama_4_scaling_beta", None),
        ("ministral3", "config.text_config.rope_parameters", "llama_4_scaling_beta", "0.1"),
        ("ministral3", "config.text_config.rope_parameters", "apply_yarn_scaling", False),
        ("lighton_ocr", "config.text_config", "model_type", "qwen2"),
        ("lighton_ocr", "config.text_config", "use_sliding_window", True),
        ("lighton_ocr", "preprocessor_config", "patch_size", 6),
        ("paddleocr_vl", "config.text_config", "use_bias", True),
        ("paddleocr_vl", "config.text_config", "compression_ratio", 2),
        ("paddleocr_vl", "config.text_config", "use_3d_rope", False),
        ("paddleocr_vl", "config.text_config", "rope_is_neox_style", False),
        ("paddleocr_vl", "config.vision_config", "hidden_act", "gelu"),
        ("paddleocr_vl", "config.vision_config", "num_channels", 1),
        ("paddleocr_vl", "config.vision_config.rope_parameters", "rope_type", "yarn"),
        ("paddleocr_vl", "preprocessor_config", "patch_size", 8),
        ("paddleocr_vl", "preprocessor_config", "merge_size", 1),
        ("paddleocr_vl", "preprocessor_config", "temporal_patch_size", 2),
        ("paddleocr_vl", "preprocessor_config", "do_resize", False),
    ],
)
def test_a_key_that_epd_cannot_follow_stops_the_start(models, tmp_path, name, place, key, value):
    filename, *sections = place.split(".")
    folder = shutil.copytree(models(name).folder, tmp_path / "model")
    values = section = json.loads((path := folder / f"{filename}.json").read_text())
    for each in sections:
        section = section[each]
    section[key] = value
    path.write_text(json.dumps(values))
    with pytest.raises(ModelError) as refusal:
        open_model(str(folder))
    assert key in str(refusal.value).replace(str(folder), "")
