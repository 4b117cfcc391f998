"""Gemma's published configs load in each spelling, and what epd lacks is refused by name."""

import json
import shutil

import pytest
import torch
import transformers

from epd.errors import ModelError, RequestError
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.checkpoint import Checkpoint
from epd.models.hub import open_model
from epd.models.recipe import Size
from epd.models.registry import family_class
from epd.protocol.media import MediaOptions
from tests.support.tiny import auto_class

pytestmark = pytest.mark.slow

SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
SMALL_TOWER = {"use_clipped_linears": True, "rope_parameters": {"rope_type": "default"}}
LARGE_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "global_head_dim": 72,
    "standardize": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}


def shape(layers, width, heads, kv_heads, mlp):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
    }


def gemma4(text, vision, period=6, audio=None, kind="Gemma4", **more):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    common = {
        "layer_types": kinds * (text["num_hidden_layers"] // period),
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "use_bidirectional_attention": None,
        "final_logit_softcapping": 30.0,
    }
    return {
        "architectures": [f"{kind}ForConditionalGeneration"],
        "model_type": kind.lower().replace("unified", "_unified"),
        "text_config": common | text | more,
        "vision_config": vision,
        "audio_config": audio,
    }


# Each with its billions of parameters.
PUBLISHED = {
    "3 1B": (
        1.0,
        shape(26, 1152, 4, 1, 6912)
        | {
            "architectures": ["Gemma3ForCausalLM"],
            "model_type": "gemma3_text",
            "vocab_size": 262144,
            "rope_local_base_freq": 10000,
            "rope_scaling": None,
            "rope_theta": 1000000,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
        },
    ),
    "3 4B": (
        4.3,
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": {
                "model_type": "gemma3_text",
                "hidden_size": 2560,
                "intermediate_size": 10240,
                "num_hidden_layers": 34,
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "sliding_window": 1024,
            },
            "vision_config": SIGLIP,
        },
    ),
    "4 E2B": (
        5.1,
        gemma4(
            shape(35, 1536, 8, 1, 6144),
            SMALL_TOWER,
            period=5,
            audio={},
            num_kv_shared_layers=20,
            use_double_wide_mlp=True,
        ),
    ),
    "4 E4B": (
        8.0,
        gemma4(shape(42, 2560, 8, 2, 10240), SMALL_TOWER, audio={}, num_kv_shared_layers=18),
    ),
    "4 12B": (
        12.0,
        gemma4(
            shape(48, 3840, 16, 8, 15360) | LARGE,
            {"model_patch_size": 48},
            audio={},
            kind="Gemma4Unified",
            num_global_key_value_heads=1,
        ),
    ),
    "4 26B-A4B": (
        25.8,
        gemma4(
            shape(30, 2816, 16, 8, 2112) | LARGE | EXPERTS,
            LARGE_TOWER,
            num_global_key_value_heads=2,
        ),
    ),
    "4 31B": (
        31.3,
        gemma4(shape(60, 5376, 32, 16, 21504) | LARGE, LARGE_TOWER, num_global_key_value_heads=4),
    ),
}


def family_in(folder):
    checkpoint = Checkpoint("gemma", folder)
    return family_class(checkpoint)(checkpoint)


class Shapes(Kernels):
    """Packs no experts: on the meta device, thousands of them would take seconds."""

    def experts(self, experts, activation, routing):
        assert len(experts) == EXPERTS["num_experts"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_weight_has_transformers_name_and_shape(tmp_path, name):
    billions, older = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(older))
    processor = {"size": {"height": 896, "width": 896}} if name == "3 4B" else {}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    family, config = family_in(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    assert family_in(tmp_path).decoder == family.decoder

    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.1)
    theirs, read = model.state_dict(), set()
    del theirs["lm_head.weight"]  # tied, and so not in the files
    theirs |= {n: torch.ones(w.shape) for n, w in theirs.items() if w.numel() == 1}
    weights = family.weights({n: lambda n=n: read.add(n) or theirs[n] for n in theirs})
    kernels = Shapes(torch.device("meta"), torch.bfloat16)
    Decoder(family.decoder, weights, kernels, Ranks())
    if family.has_tower:
        family.load_tower(weights, kernels)
    audio = ("model.audio_tower.", "model.embed_audio.")
    assert {n for n in theirs.keys() - read if not n.startswith(audio)} == set()


def edited(model, tmp_path, filename, section, **changes):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    values = json.loads((folder / filename).read_text())
    (values[section] if section else values).update(changes)
    (folder / filename).write_text(json.dumps(values))
    return str(folder)


TEXT, VISION = ("config.json", "text_config"), ("config.json", "vision_config")
IMAGES, VIDEOS = (("processor_config.json", f"{kind}_processor") for kind in ("image", "video"))


@pytest.mark.parametrize(
    ("name", "where", "key", "value"),
    [
        ("gemma3", TEXT, "attn_logit_softcapping", 50.0),
        ("gemma3", TEXT, "final_logit_softcapping", 30.0),
        ("gemma3", TEXT, "use_bidirectional_attention", True),
        ("gemma3", TEXT, "is_causal", False),
        ("gemma3", TEXT, "hidden_activation", "silu"),
        ("gemma3", TEXT, "attention_bias", True),
        ("gemma3", TEXT, "sliding_window", None),
        ("gemma3", TEXT, "layer_types", ["full_attention"]),
        ("gemma3", TEXT, "per_layer_config", {"1": {"head_dim": 64}}),
        ("gemma3", TEXT, "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("gemma3", VISION, "hidden_act", "gelu"),
        ("gemma3", VISION, "num_channels", 1),
        ("gemma3", ("config.json", None), "mm_tokens_per_image", 50),
        ("gemma3", ("config.json", None), "image_token_index", 1000),
        ("gemma3", ("processor_config.json", None), "image_seq_length", 64),
        ("gemma3", ("preprocessor_config.json", None), "do_pan_and_scan", True),
        ("gemma3", ("preprocessor_config.json", None), "size", {"height": 28, "width": 56}),
        ("gemma4_e", TEXT, "use_bidirectional_attention", "all"),
        ("gemma4_e", TEXT, "hidden_activation", "silu"),
        ("gemma4_e", TEXT, "layer_types", ["chunked_attention"] * 5),
        ("gemma4_e", TEXT, "num_kv_shared_layers", 4),
        ("gemma4_e", TEXT, "vocab_size_per_layer_input", 100),
        ("gemma4_e", TEXT, "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("gemma4_e", TEXT, "per_layer_config", {"1": {"head_dim": 64}}),
        ("gemma4_e", TEXT, "per_layer_config", {"00": {"sliding_window": 8}}),
        ("gemma4_e", TEXT, "per_layer_config", {"2": {"skip": ["mlp"]}}),
        ("gemma4_e", VISION, "num_key_value_heads", 1),
        ("gemma4_e", VISION, "hidden_activation", "silu"),
        ("gemma4_e", VISION, "rope_parameters", {"rope_type": "yarn"}),
        ("gemma4_e", ("config.json", None), "vision_config", None),
        ("gemma4_e", IMAGES, "patch_size", 4),
        ("gemma4_e", IMAGES, "max_soft_tokens", 64),
        ("gemma4_e", IMAGES, "do_resize", False),
        ("gemma4_e", VIDEOS, "image_mean", [0.5] * 3),
        ("gemma4_e", VIDEOS, "do_sample_frames", False),
        ("gemma4_unified", VISION, "output_proj_dims", 32),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(models, tmp_path, name, where, key, value):
    folder = edited(models(name), tmp_path, *where, **{key: value})
    with pytest.raises(ModelError) as refusal:
        open_model(folder)
    assert key in str(refusal.value).replace(folder, "")


def test_a_picture_longer_than_the_table_of_positions_is_refused(models, tmp_path):
    family = open_model(edited(models("gemma4_unified"), tmp_path, *VISION, mm_posemb_size=69))
    with pytest.raises(RequestError, match="70 tokens, and the model has positions for 69"):
        family.plan_image(Size(900, 4), MediaOptions(), low_detail=False)
