"""The published configs of Qwen3.5 and of the Qwens with experts load, and no key is ignored."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers

from epd.errors import ModelError
from epd.kernels.reference import Kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.checkpoint import Checkpoint
from epd.models.hub import open_model
from epd.models.registry import family_class
from epd.protocol.prompt import BLOCK_SIZE
from tests.support.bare import Bare
from tests.support.oracle import Oracle
from tests.support.pictures import ask, noise
from tests.support.tiny import auto_class
from tests.support.tiny_qwen import WRITERS, edit

pytestmark = pytest.mark.slow

MROPE = {"rope_type": "default", "mrope_interleaved": True}
QWEN3_5_ROPE = MROPE | {
    "mrope_section": [11, 11, 10],
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
}
QWEN3_30B = {
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def qwen3_5(layers, width, heads, kv_heads, value_heads, vision=(), tied=False, **more):
    kind = "Qwen3_5Moe" if "num_experts" in more else "Qwen3_5"
    text = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": QWEN3_5_ROPE,
    }
    return {
        "architectures": [f"{kind}ForConditionalGeneration"],
        "model_type": kind.lower().replace("moe", "_moe"),
        "text_config": text | more,
        "vision_config": {"deepstack_visual_indexes": [], "out_hidden_size": width, **dict(vision)},
        "tie_word_embeddings": tied,
    }


SMALL_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
# The config, billions of weights, MiB of delta-rule matrices a sequence, and KiB of KV a token.
PUBLISHED = {
    "Qwen3.5-0.8B": (
        qwen3_5(24, 1024, 8, 2, 16, SMALL_TOWER, tied=True, intermediate_size=3584),
        0.85,
        18,
        12,
    ),
    "Qwen3.5-9B": (qwen3_5(32, 4096, 16, 4, 32, intermediate_size=12288), 9.4, 48, 32),
    "Qwen3.8-27B": (
        qwen3_5(64, 5120, 24, 4, 48, intermediate_size=17408, output_gate_type="swish"),
        27,
        144,
        64,
    ),
    "Qwen3.5-35B-A3B": (qwen3_5(40, 2048, 16, 2, 32, num_experts=256), 35, 60, 20),
    "Qwen3-VL-30B-A3B": (
        {
            "architectures": ["Qwen3VLMoeForConditionalGeneration"],
            "model_type": "qwen3_vl_moe",
            "text_config": QWEN3_30B
            | {"rope_theta": 5e6, "rope_scaling": MROPE | {"mrope_section": [24, 20, 20]}},
            "vision_config": {"out_hidden_size": 2048},
            "tie_word_embeddings": False,
        },
        31,
        0,
        96,
    ),
    "Qwen3-30B-A3B": (
        QWEN3_30B
        | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        | {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None},
        30.5,
        0,
        96,
    ),
}
# Keys of transformers' config classes that do not change what inference computes.
NO_ARITHMETIC = {
    "initializer_range", "use_cache", "attention_dropout", "output_router_logits",
    "router_aux_loss_coef", "pad_token_id", "bos_token_id", "eos_token_id",
    "sliding_window",  # without use_sliding_window
    *(field.name for field in dataclasses.fields(transformers.PreTrainedConfig)),
}  # fmt: skip


class Weighing(Kernels):
    """Counts the weights that it is given. Packing 30,000 experts would take a minute."""

    def __init__(self):
        super().__init__(torch.device("meta"), torch.bfloat16)
        self.elements = 0

    def place(self, weight):
        self.elements += weight.numel()
        return super().place(weight)

    def lookup(self, table):
        self.elements += table.numel()
        return super().lookup(table)

    def experts(self, experts, activation, routing):
        self.elements += sum(e.gate.numel() + e.up.numel() + e.down.numel() for e in experts)


def family_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    checkpoint = Checkpoint("model", folder)
    return family_class(checkpoint)(checkpoint)


def transformers_weights(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return dict(auto_class(config).from_config(config).named_parameters())


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_weight_is_read_but_those_of_the_drafting_layer(tmp_path, name):
    config, billions, state, kv = PUBLISHED[name]
    family, read = family_of(tmp_path, config), set()
    theirs = transformers_weights(tmp_path)
    assert sum(w.numel() for w in theirs.values()) / 1e9 == pytest.approx(billions, rel=0.02)
    if name.startswith("Qwen3-VL"):
        theirs |= {n: w.mT for n, w in theirs.items() if ".experts." in n}
    unused = {"mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.input_layernorm.weight"}
    readers = {n: lambda n=n: read.add(n) or theirs[n] for n in theirs.keys() | unused}
    if family.has_tower:
        family.load_tower(family.weights(readers), Weighing())
    Decoder(family.decoder, family.weights(readers), Weighing(), Ranks())
    assert read == theirs.keys()

    sizes = {group.name: group.block_bytes(1, itemsize=2) for group in family.decoder.cache_groups}
    assert sizes["kv"] == kv * 1024 * BLOCK_SIZE
    assert state <= sizes.get("state", 0) / 2**20 <= state * 1.075  # with the convolution's inputs


def test_a_rank_loads_only_its_share_of_the_experts_and_of_the_delta_rule(tmp_path):
    def loaded(rank, size):
        ranks, kernels = Ranks(), Weighing()
        ranks.rank, ranks.size = rank, size
        Decoder(family.decoder, weights, kernels, ranks)
        return kernels.elements

    family = family_of(tmp_path, qwen3_5(4, 2048, 16, 2, 32, num_experts=256))
    weights = family.weights({n: lambda w=w: w for n, w in transformers_weights(tmp_path).items()})
    assert loaded(0, 4) == loaded(3, 4) == pytest.approx(loaded(0, 1) / 4, rel=0.005)


@pytest.mark.parametrize("name", WRITERS)
def test_absent_keys_have_transformers_defaults(models, tmp_path, name):
    config = models(name).oracle.model.config
    named = {"architectures": config.architectures}
    sections = (
        {"text_config": {"dtype": "float32"}, "vision_config": {}} if config.sub_configs else {}
    )
    defaults = type(config)().to_dict()
    for section in (defaults, defaults.get("text_config", {})):
        section.pop("tie_word_embeddings", None)  # published configs always say
    spelt_out, left_out = (family_of(tmp_path, each | named) for each in (defaults, sections))
    assert left_out.decoder == spelt_out.decoder


def another(key, value):
    if key == "layer_types":
        return value[1:] + value[:1]
    if key == "rope_parameters":
        return value | {"rope_theta": 77.0}
    return {bool: not value, str: "relu", list: [0]}.get(type(value), value * 2)


@pytest.mark.parametrize("name", WRITERS)
def test_each_key_of_transformers_text_config_is_read_or_refused_by_name(models, tmp_path, name):
    model = models(name)
    folder = shutil.copytree(model.folder, tmp_path / "model")
    text = model.oracle.model.config.get_text_config()
    keys = {field.name for field in dataclasses.fields(text)} - NO_ARITHMETIC
    if name == "qwen3_moe":
        keys -= {"intermediate_size"}  # the tiny model has no dense layer
    if name == "qwen3_5":
        keys -= {"tie_word_embeddings"}  # the outer config ties them already
    for key in keys:
        shutil.copy(model.folder / "config.json", folder)
        saved_as = text.attribute_map.get(key, key)
        edit(folder / "config.json", {saved_as: another(key, getattr(text, key))}, "text_config")
        try:
            outcome = open_model(str(folder)).decoder != model.family.decoder
        except ModelError as error:
            outcome = key in str(error) or (key == "head_dim" and "mrope_section" in str(error))
        assert outcome, key


@pytest.mark.parametrize(
    ("name", "section", "key", "value"),
    [
        ("qwen3_5", "text_config", "attn_output_gate", False),
        ("qwen3_5", "text_config", "output_gate_type", "sigmoid"),
        ("qwen3_5", "text_config", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5", "text_config", "linear_num_value_heads", 6),
        ("qwen3_5", "text_config", "use_sliding_window", True),
        ("qwen3_5", "text_config", "is_causal", False),
        ("qwen3_5", "text_config", "per_layer_config", {"1": {"num_key_value_heads": 4}}),
        ("qwen3_5", "vision_config", "deepstack_visual_indexes", [1]),
        ("qwen3_5", "vision_config", "hidden_act", "relu"),
        ("qwen3_5", "vision_config", "in_channels", 1),
        ("qwen3_5", "vision_config", "num_attention_heads", 4),
        ("qwen3_5", "vision_config", "num_hidden_layers", 2),
        ("qwen3_5", "vision_config", "rope_theta", 100.0),
        ("qwen3_5_moe", "text_config", "norm_topk_prob", False),
        ("qwen3_5_moe", "text_config", "mlp_only_layers", [0]),
        ("qwen3_5_moe", "text_config", "decoder_sparse_step", 2),
        ("qwen3_vl_moe", "text_config", "norm_topk_prob", False),
        ("qwen3_moe", None, "num_experts_per_tok", 9),
        ("qwen3_moe", None, "decoder_sparse_step", 0),
        ("qwen3_moe", None, "is_causal", False),
        ("qwen3_moe", None, "per_layer_config", {"1": {"num_experts_per_tok": 1}}),
    ],
)
def test_other_keys_that_would_change_the_answer_are_refused_by_name(
    models, tmp_path, name, section, key, value
):
    folder = shutil.copytree(models(name).folder, tmp_path / "model")
    edit(folder / "config.json", {key: value}, section)
    with pytest.raises(ModelError, match=key):
        open_model(str(folder))


TINY_ROPE = MROPE | {"rope_theta": 50.0, "mrope_section": [6, 5, 5]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": TINY_ROPE | YARN | {"partial_rotary_factor": 0.5}},
        {"rope_parameters": TINY_ROPE, "partial_rotary_factor": 0.5},
        {"layer_types": None, "full_attention_interval": 2, "rms_norm_eps": 0.01},
    ],
    ids=["YaRN", "the rotary share outside rope_parameters", "an interval for layer_types"],
)
def test_other_spellings_and_long_contexts_give_transformers_logits(models, tmp_path, keys):
    folder = shutil.copytree(models("qwen3_5").folder, tmp_path / "model")
    edit(folder / "config.json", keys, "text_config")
    bare, oracle, messages = Bare(open_model(str(folder))), Oracle(folder), ask(noise(1), "?")
    expected = oracle.model(**oracle.inputs(messages)).logits[0]
    torch.testing.assert_close(bare.logits(bare.plan(messages)), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_a_turn_ends_at_the_tokenizers_end_token_too(models, tmp_path, has_generation_config):
    """Qwen3.5's config.json names only the end of a document, and fine-tunes inherit that."""
    model, end_of_document = models("qwen3_5"), 270
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit(folder / "config.json", {"eos_token_id": end_of_document}, "text_config")
    edit(folder / "generation_config.json", {"eos_token_id": end_of_document})
    if not has_generation_config:
        (folder / "generation_config.json").unlink()
    end_of_turn = model.oracle.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert open_model(str(folder)).checkpoint.eos_token_ids() == {end_of_document, end_of_turn}
