"""Checkpoints load as they are published, in the older spellings and in transformers 5's."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from epd.errors import ConfigError, ModelError
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.checkpoint import Checkpoint
from epd.models.hub import open_model
from epd.models.registry import family_class
from tests.support.bare import Bare
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow

MESSAGES = ask(noise(1, (100, 30)), "?")
OLDER_NAMES = {
    "qwen": {"model.language_model.": "model.", "model.visual.": "visual."},
    "llav": {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.": "",
    },
    "smol": {},
}
QWEN2_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "sliding_window": 32768,
    "use_sliding_window": False,
}
PUBLISHED = {
    "Qwen2VL": QWEN2_7B
    | {
        "model_type": "qwen2_vl",
        "vision_config": {
            "depth": 32,
            "embed_dim": 1280,
            "mlp_ratio": 4,
            "num_heads": 16,
            "in_chans": 3,
            "hidden_size": 3584,
            "patch_size": 14,
        },
    },
    "Qwen2_5_VL": QWEN2_7B
    | {
        "model_type": "qwen2_5_vl",
        "max_position_embeddings": 128000,
        "vision_config": {
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "out_hidden_size": 3584,
            "tokens_per_second": 2,
        },
    },
    "Qwen3VL": {
        "model_type": "qwen3_vl",
        "text_config": {
            "vocab_size": 151936,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 262144,
            "rope_theta": 5e6,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [24, 20, 20],
            },
        },
        "vision_config": {
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "out_hidden_size": 4096,
        },
    },
    "LlavaNext": {
        "model_type": "llava_next",
        "text_config": {
            "model_type": "mistral",
            "max_position_embeddings": 32768,
            "rope_theta": 1e6,
            "sliding_window": None,
            "vocab_size": 32064,
        },
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 1024,
            "image_size": 336,
            "intermediate_size": 4096,
            "num_attention_heads": 16,
            "num_hidden_layers": 24,
            "patch_size": 14,
        },
    },
}


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model.folder, tmp_path / "model")


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def logits(folder):
    bare = Bare(open_model(str(folder)))
    return bare.logits(bare.plan(MESSAGES))


def published(tmp_path, name):
    config = PUBLISHED[name] | {"architectures": [f"{name}ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    checkpoint = Checkpoint(name, tmp_path)
    return family_class(checkpoint)(checkpoint)


def as_older_config(config):
    text = config["text_config"]
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope.pop("rope_theta")
    if "mrope_section" in rope:
        text["rope_scaling"] = rope
    if config["model_type"].startswith("qwen2"):
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config |= config.pop("text_config") | {
            "model_type": config["model_type"],
            "sliding_window": 64,
        }


@pytest.mark.parametrize("older", [False, True])
def test_either_spelling_in_shards_gives_the_same_logits(model, folder, older):
    def spell(name):
        renames = OLDER_NAMES[model.name[:4]] if older else {}
        start = next((start for start in renames if name.startswith(start)), None)
        return renames[start] + name.removeprefix(start) if start else name

    weights = {spell(name): w.detach() for name, w in model.oracle.model.named_parameters()}
    shard_of = {name: f"model-{n % 3}.safetensors" for n, name in enumerate(weights)}
    (folder / "model.safetensors").unlink()
    for shard in set(shard_of.values()):
        save_file({n: w for n, w in weights.items() if shard_of[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    template = {"chat_template": (folder / "chat_template.jinja").read_text()}
    (folder / "chat_template.jinja").unlink()
    if older:
        edit(folder / "config.json", as_older_config)
        (folder / "chat_template.json").write_text(json.dumps(template))
    else:
        edit(folder / "tokenizer_config.json", lambda values: values.update(template))
    assert torch.equal(logits(folder), logits(model.folder))


@pytest.mark.parametrize(
    ("name", "section", "key", "value", "named"),
    [
        ("qwen2_vl", "text_config", "use_sliding_window", True, "use_sliding_window"),
        ("qwen2_vl", "text_config", "layer_types", ["sliding_attention"] * 2, "layer_types"),
        ("qwen2_5_vl", "text_config", "rope_scaling", {"type": "dynamic", "factor": 4}, "dynamic"),
        (
            "qwen2_5_vl",
            "text_config",
            "rope_scaling",
            {"mrope_section": [1, 1, 1]},
            "mrope_section",
        ),
        ("qwen2_5_vl", "vision_config", "hidden_act", "relu", "hidden_act"),
        ("qwen3_vl", "text_config", "is_causal", False, "is_causal"),
        ("qwen3_vl", "text_config", "attention_bias", True, "attention_bias"),
        (
            "qwen3_vl",
            "text_config",
            "rope_parameters",
            {"mrope_interleaved": False},
            "mrope_interleaved",
        ),
        ("qwen3_vl", None, "quantization_config", {"bits": 4}, "quantization_config"),
        ("llava_mistral", "text_config", "sliding_window", 64, "sliding_window"),
        ("llava_mistral", "text_config", "model_type", "gemma", "gemma"),
        ("llava_mistral", None, "vision_feature_layer", [-1, -2], "vision_feature_layer"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(
    models, tmp_path, name, section, key, value, named
):
    folder = shutil.copytree(models(name).folder, tmp_path / "model")
    edit(folder / "config.json", lambda config: config.get(section, config).update({key: value}))
    with pytest.raises(ModelError, match=named):
        open_model(str(folder))


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_weight_of_the_published_7b_has_transformers_name_and_shape(tmp_path, name):
    family, read = published(tmp_path, name), set()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        theirs = dict(
            transformers.AutoModelForImageTextToText.from_config(config).named_parameters()
        )
    weights = family.weights({n: lambda n=n: read.add(n) or theirs[n] for n in theirs})
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    family.load_tower(weights, kernels)
    Decoder(family.decoder, weights, kernels, Ranks())

    assert 7e9 < sum(weight.numel() for weight in theirs.values()) < 9e9
    past_the_feature_layer = ("vision_tower.encoder.layers.23.", "vision_tower.post_layernorm.")
    assert {
        n for n in theirs.keys() - read if not any(s in n for s in past_the_feature_layer)
    } == set()


def test_a_rank_loads_only_its_share(tmp_path):
    class Counting(Kernels):
        elements = 0

        def place(self, weight):
            self.elements += weight.numel()
            return super().place(weight)

        def lookup(self, table):
            self.elements += table.numel()
            return super().lookup(table)

    def loaded(size):
        (ranks := Ranks()).size, kernels = size, Counting(torch.device("meta"), torch.bfloat16)
        Decoder(family.decoder, weights, kernels, ranks)
        return kernels.elements

    family = published(tmp_path, "Qwen2VL")
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        theirs = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    weights = family.weights({name: lambda w=w: w for name, w in theirs.items()})
    assert loaded(4) / loaded(1) == pytest.approx(0.25, abs=1e-3)
    with pytest.raises(ConfigError, match="These sizes do: 1, 2, 4, 28"):
        family.decoder.check_ranks(7)
