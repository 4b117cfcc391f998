"""The ways in which tools write quantised checkpoints, and what is refused before a start."""

import json
import re

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from safetensors.torch import load_file, save_file

from epd.cluster.deployment import DeploymentSpec
from epd.config import Config
from epd.errors import ConfigError, ModelError
from epd.kernels.cpu.kernels import NativeKernels
from epd.models.hub import open_model
from tests.support.bare import REFERENCE, Bare
from tests.support.pictures import ask
from tests.support.quantize import (
    RECIPES,
    CompressedTensors,
    Gptq,
    calibrate,
    ints,
    read_config,
    write_quantized,
)
from tests.support.tiny import write_text_only

pytestmark = pytest.mark.slow

MESSAGES = ask("Several blocks of text, and then some more.")
DOWN = "model.layers.0.mlp.down_proj"
WEIGHTS = "config_groups.group_0.weights"


@pytest.fixture
def write(models, tmp_path):
    def write(recipe, family="qwen2", changes=None, **options):
        """`changes` has new values for dotted keys of `quantization_config`."""
        folder = tmp_path / "quantized"
        write_quantized(models(family).folder, folder, RECIPES[recipe], **options)
        config = read_config(folder)
        for path, value in (changes or {}).items():
            *sections, key = path.split(".")
            place = config["quantization_config"]
            for section in sections:
                place = place[section]
            place[key] = value
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


def logits(folder, kernels=REFERENCE):
    bare = Bare(open_model(str(folder)), kernels)
    return bare.logits(bare.plan(MESSAGES))


def assert_as_in_transformers(folder, model):
    ids = Bare(open_model(str(folder))).plan(MESSAGES).prompt.token_ids
    with torch.no_grad():
        expected = model(torch.tensor([list(ids)])).logits[0]
    torch.testing.assert_close(logits(folder), expected, atol=2e-4, rtol=1e-4)


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_a_model_that_compressed_tensors_saved_is_as_transformers_loads_it(tmp_path, preset):
    """These are llmcompressor's steps, with its presets."""
    write_text_only(tmp_path, transformers.Qwen2Config, hidden_size=256, intermediate_size=384)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        scales, zeros = calibrate(module.weight.data, scheme.weights)
        module.weight_scale.data, module.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    plain = transformers.CompressedTensorsConfig(dequantize=True)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=plain)
    for module in twin.modules():
        module.quantization_enabled = False  # or the package would round activations
    assert (
        open_model(str(tmp_path))
        .weights()
        .matrix("model.language_model.layers.0.mlp.down_proj", 256, 384)
        .is_quantized
    )
    assert_as_in_transformers(tmp_path, twin)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8-block", "fp8-tensor"])
def test_fp8_is_as_transformers_dequantises_it(write, recipe):
    folder = write(recipe, only="model.layers", changes={"dequantize": True})
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_as_in_transformers(folder, twin)


def test_awq_is_as_compressed_tensors_converts_it(write):
    folder = write("awq")
    converted = AutoAWQConverter(group_size=8).process(load_file(folder / "model.safetensors"))
    own = {n.removeprefix(f"{DOWN}."): t for n, t in converted.items() if n.startswith(DOWN)}
    own["weight_scale"] = own["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    expected = compressor.decompress(own, CompressedTensors(ints(4, 8, zeros=True)).scheme)
    family = open_model(str(folder))
    weight = family.weights().matrix(family.rename(DOWN), 64, 96).weight
    assert torch.equal(weight.dequantize(), expected["weight"])


def test_the_settings_may_lie_in_text_config(write):
    folder = write("pack", "qwen3_vl")
    expected, config = logits(folder), read_config(folder)
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits(folder), expected)


@pytest.mark.parametrize(
    ("recipe", "filename", "settings"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 8, "w_bit": 4}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 8, "model_file_base_name": "g"}),
    ],
)
def test_the_settings_may_lie_in_a_side_file(write, recipe, filename, settings):
    folder = write(recipe)
    expected, config = logits(folder), read_config(folder)
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"qweight, but config.json has no quantization_config"):
        open_model(str(folder))
    (folder / filename).write_text(json.dumps(settings))
    stem = settings.get("model_file_base_name", "model")
    (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    assert torch.equal(logits(folder), expected)


def test_gptq_may_have_other_settings_for_some_modules(write, tmp_path):
    dynamic = {"+:.*down_proj": {"bits": 8, "group_size": 8}, "-:.*lm_head": {}}
    folder = write("gptq-channel", changes={"dynamic": dynamic}, twin=tmp_path / "twin")
    weight = load_file(tmp_path / "twin/model.safetensors")[f"{DOWN}.weight"]
    own, twin = RECIPES["gptq-8-ordered"].pack(DOWN, weight)
    edit_tensors(folder, lambda all: all.update({f"{DOWN}.{n}": own[n].contiguous() for n in own}))
    edit_tensors(tmp_path / "twin", lambda all: all.update({f"{DOWN}.weight": twin.contiguous()}))
    torch.testing.assert_close(logits(folder), logits(tmp_path / "twin"), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("bits", "written", "named"),
    [(4, "gptq_v2", "gptq"), (8, "gptq_v2", "gptq"), (4, "gptq", "gptq_v2")],
)
def test_symmetric_gptq_is_read_right_under_either_formats_name(
    models, tmp_path, bits, written, named
):
    """Qwen3.5's own GPTQ copies are reported to have the zeros of `gptq_v2` and to say `gptq`."""
    folder, twin = tmp_path / "quantized", tmp_path / "twin"
    write_quantized(models("qwen2").folder, folder, Gptq(ints(bits, 8), version=written), twin)
    config = read_config(folder)
    config["quantization_config"]["checkpoint_format"] = named
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits(folder), logits(twin), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["pack", "pack-zeros"])
def test_packed_stacks_may_be_named_without_weight(write, recipe):
    """Four-bit copies of Gemma 4's experts have `gate_up_proj_packed` and `gate_up_proj_scale`."""

    def shorten(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+\.weight_", name)]:
            tensors[name.replace(".weight_", "_")] = tensors.pop(name)
        assert any(name.endswith("experts.gate_up_proj_packed") for name in tensors)

    expected = logits(folder := write(recipe, "gemma4_experts", experts="stacked"))
    edit_tensors(folder, shorten)
    assert torch.equal(logits(folder), expected)


ONLINE = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": "input"}]}}}
REFUSED = [
    ("awq", "quant_method", "bitsandbytes", "Supported: fp8, .*compressed-tensors, awq, gptq"),
    ("awq", "version", "gemv", "Supported: gemm"),
    ("awq", "bits", 8, "Supported: 4"),
    ("awq", "group_size", "many", "positive or -1"),
    ("gptq", "bits", 3, "Supported: 4, 8"),
    ("gptq", "checkpoint_format", "marlin", "Supported: gptq, gptq_v2"),
    ("gptq", "dynamic", {"+:.*mlp": {"bits": 2}}, "Supported: 4, 8"),
    ("fp8-block", "fmt", "e5m2", "Supported: e4m3"),
    ("fp8-block", "weight_block_size", [128], "two positive integers"),
    ("pack", "format", "nvfp4-pack-quantized", "Supported: .*pack-quantized"),
    ("pack", f"{WEIGHTS}.num_bits", 3, "Supported: 4, 8"),
    ("pack", f"{WEIGHTS}.strategy", "tensor_group", "Supported: tensor, channel"),
    ("float-channel", f"{WEIGHTS}.num_bits", 4, "Supported: 8"),
    ("pack", "kv_cache_scheme", {"num_bits": 8, "type": "float"}, "Remove that key"),
    ("pack", "sparsity_config", {"format": "sparse-24-bitmask"}, "Supported: dense"),
    ("pack", "transform_config", ONLINE, "Supported: weight_input"),
]


@pytest.mark.parametrize(("recipe", "key", "value", "advice"), REFUSED)
def test_what_cannot_be_served_is_named_with_what_would_work(write, recipe, key, value, advice):
    folder = write(recipe, changes={key: value}, only=DOWN)
    with pytest.raises(ModelError, match=f"quantization_config.*{key.split('.')[-1]}.*{advice}"):
        DeploymentSpec(Config(model=str(folder)))


def test_a_quantised_embedding_table_is_refused(write):
    folder = write("float-channel")
    edit_tensors(folder, lambda all: all.update({"model.embed_tokens.weight_scale": torch.ones(1)}))
    with pytest.raises(ModelError, match="quantised embedding table"):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("recipe", "tensor", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "weight is stored as float8_e4m3fn"),
        ("fp8-block", "weight_scale_inv", lambda t: t[:, :5], "fits no weight_block_size"),
        ("float-channel", "weight", lambda t: t.float(), "weight is stored as float32"),
        ("pack-zeros", "weight_zero_point", None, "has no weight .*weight_zero_point"),
        ("pack", "weight_packed", lambda t: t[:, :9], "does not pack 96 values of 4 bits"),
        ("gptq-ordered", "g_idx", lambda t: t // 2, "g_idx does not put 8 inputs in each group"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(write, recipe, tensor, change, message):
    def damage(tensors):
        old = tensors.pop(name := f"{DOWN}.{tensor}")
        if change:
            tensors[name] = change(old).contiguous()

    edit_tensors(folder := write(recipe), damage)
    with pytest.raises(ModelError, match=message):
        logits(folder)


@pytest.mark.parametrize(
    ("family", "recipe", "experts", "module"),
    [
        ("qwen3_moe", "awq", "apart", "experts.0.down_proj"),
        ("qwen3_vl_moe", "fp8-block", "stacked", "experts.down_proj"),
    ],
)
def test_a_share_that_cuts_groups_is_refused_before_ray(write, family, recipe, experts, module):
    folder = str(write(recipe, family, experts=experts))
    DeploymentSpec(Config(model=folder, tensor_parallel_size=2))
    message = f"4 gives a rank 12 of the 48 inputs of .*{module}, .*groups of 8 .* work: 1, 2.$"
    with pytest.raises(ConfigError, match=message):
        DeploymentSpec(Config(model=folder, tensor_parallel_size=4))


def test_a_module_that_is_left_out_does_not_limit_the_ranks(write):
    folder = write("awq", "qwen3_moe", only=".*self_attn")
    assert DeploymentSpec(Config(model=str(folder), tensor_parallel_size=4)).family.quantization


def test_the_flag_may_confirm_the_format_and_not_contradict_it(write, models):
    folder = str(write("awq"))
    for name in ("AWQ", "awq_marlin", "int8"):
        DeploymentSpec(Config(model=folder, quantization=name))
    with pytest.raises(ConfigError, match=r"is gptq, but .* is quantised as awq. Leave out"):
        DeploymentSpec(Config(model=folder, quantization="gptq"))
    with pytest.raises(ConfigError, match=r"is not quantised.*--quantization int8"):
        DeploymentSpec(Config(model=str(models("qwen2").folder), quantization="fp8"))


def test_int8_rounds_what_the_checkpoint_left_out(write):
    folder = write("awq", only=".*mlp")
    error = (logits(folder, NativeKernels(torch.float32, int8=True)) - logits(folder)).abs().mean()
    assert 1e-4 < error < 0.1
