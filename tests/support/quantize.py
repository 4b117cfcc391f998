"""Quantised copies of a checkpoint, each with its dequantised twin for transformers.

compressed-tensors chooses the scales, rounds, packs and dequantises. The other formats are
repacked from its integers: FP8 as transformers writes it, AWQ and GPTQ as their own packers do.
"""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

STACKS = "experts.gate_up_proj", "experts.down_proj"
_TABLES = r"embed_tokens|position_embedding|pos_embed"  # matrices that are no linear layers


def calibrate(weight, args):
    """Scales and zeros from each block's least and greatest value, as llmcompressor's `minmax`."""
    outputs, inputs = weight.shape
    rows, columns = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    padded = F.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    return (scales.flatten(), zeros.flatten()) if args.strategy == "tensor" else (scales, zeros)


@dataclass
class Recipe:
    """One way to quantise. `pack` gives a module's tensors, and the matrix that they stand for."""

    weights: dict  # compressed-tensors' arguments
    ordered: bool = False  # with activation order
    scale_dtype: torch.dtype = torch.bfloat16

    @property
    def args(self):
        return QuantizationArgs(**self.weights)

    def takes(self, weight):
        return weight.shape[1] % self.weights.get("group_size", 1) == 0

    def rounded(self, name, weight):
        """The levels, scales, zeros, each input's group, and the dequantised matrix."""
        args, inputs = self.args, weight.shape[1]
        # As in GPTQ, the modules that share an input share its order. `v_proj` is an exception.
        seed = torch.Generator().manual_seed(inputs + ("v_proj" in name))
        order = torch.randperm(inputs, generator=seed) if self.ordered else torch.arange(inputs)
        scales, zeros = calibrate(weight[:, order], args)
        scales = scales.to(self.scale_dtype)
        levels = quantize(weight[:, order], scales.float(), zeros, args, args.pytorch_dtype())
        twin, back = dequantize(levels, scales.float(), zeros, args), order.argsort()
        groups = (back // (args.group_size or inputs)).int()
        return levels[:, back], scales, zeros, groups, twin[:, back]


@dataclass
class CompressedTensors(Recipe):
    format: str = "pack-quantized"

    @property
    def scheme(self):
        return QuantizationScheme(targets=["Linear"], weights=self.args, format=self.format)

    def config(self):
        whole = QuantizationConfig(
            config_groups={"group_0": self.scheme},
            format=self.format,
            quantization_status="compressed",
        )
        return whole.model_dump(mode="json")

    def pack(self, name, weight):
        levels, scales, zeros, groups, twin = self.rounded(name, weight)
        state = {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": zeros}
        compressor = BaseCompressor.get_value_from_registry(self.format)
        tensors = compressor.compress(state, self.scheme)
        if self.ordered:  # which older versions of the package wrote
            tensors["weight_packed"] = words(levels.long() + 8, 4)
            tensors["weight_g_idx"] = groups
        else:
            twin = compressor.decompress(tensors, self.scheme)["weight"]
        return tensors | {"weight_scale": scales}, twin


@dataclass
class Fp8(Recipe):
    scale_name: str = "weight_scale_inv"
    scale_dtype: torch.dtype = torch.float32

    def config(self):
        return {"quant_method": "fp8", "weight_block_size": self.weights.get("block_structure")}

    def pack(self, name, weight):
        levels, scales, _, _, twin = self.rounded(name, weight)
        is_scalar = self.args.strategy == "tensor"
        return {"weight": levels, self.scale_name: scales[0] if is_scalar else scales}, twin


@dataclass
class Awq(Recipe):
    scale_dtype: torch.dtype = torch.float16

    def takes(self, weight):
        return super().takes(weight) and len(weight) % 8 == 0

    def config(self):
        group = self.args.group_size
        return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}

    def pack(self, name, weight):
        def by_input(signed):
            eights = (signed.long().T + 8).unflatten(1, (-1, 8))
            return words(eights[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        levels, scales, zeros, _, twin = self.rounded(name, weight)
        return {"qweight": by_input(levels), "qzeros": by_input(zeros), "scales": scales.T}, twin


@dataclass
class Gptq(Awq):
    version: str = "gptq"

    def takes(self, weight):
        return super().takes(weight) and weight.shape[1] % 8 == 0

    def config(self):
        return {
            "quant_method": "gptq",
            "bits": self.args.num_bits,
            "group_size": self.args.group_size or -1,
            "desc_act": self.ordered,
            "sym": self.args.symmetric,
            "checkpoint_format": self.version,
        }

    def pack(self, name, weight):
        levels, scales, zeros, groups, twin = self.rounded(name, weight)
        bits = self.args.num_bits
        zeros = zeros.long().T + 2 ** (bits - 1) - int(self.version == "gptq")
        packed = words(levels.long() + 2 ** (bits - 1), bits).T
        tensors = {"qweight": packed, "qzeros": words(zeros % 2**bits, bits), "scales": scales.T}
        return tensors | {"g_idx": groups}, twin


@dataclass
class Mixed:
    """compressed-tensors with a recipe for each pattern. A module that matches none is left out."""

    recipes: dict = field(default_factory=dict)

    def config(self):
        groups = {
            f"group_{n}": recipe.config()["config_groups"]["group_0"] | {"targets": [f"re:{key}"]}
            for n, (key, recipe) in enumerate(self.recipes.items())
        }
        first = next(iter(self.recipes.values()))
        return first.config() | {"format": "mixed-precision", "config_groups": groups}

    def recipe_for(self, name):
        return next((recipe for key, recipe in self.recipes.items() if re.match(key, name)), None)


def words(unsigned, bits):
    """Each row's values in int32 words, the first in the lowest bits."""
    each = unsigned.unflatten(1, (-1, 32 // bits))
    return (each << torch.arange(0, 32, bits)).sum(dim=2).to(torch.int32)


def write_quantized(source, folder, recipe, twin=None, only=".*", experts="apart", dtype=None):
    """Write `source` to `folder` with the linear layers that match `only` quantised.

    Stacked experts are written "apart", under a name each, or stay "stacked". `dtype` is that of
    the other tensors. Returns the names of the modules that were quantised.
    """
    tensors, config = load_file(source / "model.safetensors"), read_config(source)
    width = config.get("text_config", config)["hidden_size"]
    packed, plain, done = {}, dict(tensors), []

    def pack(module, weight):
        own = recipe.recipe_for(module) if isinstance(recipe, Mixed) else recipe
        if not (own and re.match(only, module) and own.takes(weight)):
            return {"weight": weight}, weight
        done.append(module)
        return own.pack(module, weight.float())

    for name, tensor in tensors.items():
        if name.endswith(STACKS):
            down = tensors[name.rpartition(".")[0] + ".down_proj"]
            stack = _stacked if experts == "stacked" else _apart
            own, plain[name] = stack(name, tensor, down.shape[1] != width, pack)
            packed |= own
        elif tensor.dim() == 2 and name.endswith(".weight") and not re.search(_TABLES, name):
            own, plain[name] = pack(module := name.removesuffix(".weight"), tensor)
            packed |= {f"{module}.{key}": value for key, value in own.items()}
        else:
            packed[name] = tensor
    if dtype:
        packed |= {n: t.to(dtype) for n, t in packed.items() if t is tensors.get(n)}
    _save(source, folder, packed, config | {"quantization_config": recipe.config()})
    if twin:
        _save(source, twin, plain, config)
    return done


def _stacked(name, stack, transposed, pack):
    each, twins = zip(*(pack(name, m) for m in (stack.mT if transposed else stack)), strict=True)
    keys = each[0].keys() - {"weight_shape"}
    stacks = {key: torch.stack([own[key] for own in each]) for key in keys}
    if "weight_packed" in stacks:
        named = {f"{name}.{key}": value for key, value in stacks.items()}
    else:
        named = {
            name + key.removeprefix("weight"): value.mT
            if transposed and value.dim() == 3
            else value
            for key, value in stacks.items()
        }
    return named, torch.stack(twins).mT if transposed else torch.stack(twins)


def _apart(name, stack, transposed, pack):
    experts, _, kind = name.rpartition(".")
    parts = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
    named, twins = {}, []
    for number, matrix in enumerate(stack.mT if transposed else stack):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            own, twin = pack(module := f"{experts}.{number}.{part}", rows)
            named |= {f"{module}.{key}": value for key, value in own.items()}
            twins.append(twin)
    whole = torch.cat(twins).unflatten(0, (len(stack), -1))
    return named, whole.mT if transposed else whole


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def _save(source, folder, tensors, config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def fp8(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


def ints(bits, group=None, zeros=False):
    shape = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"num_bits": bits, "symmetric": not zeros, **shape}


RECIPES = {  # with groups that suit the tiny models
    "fp8-block": Fp8(fp8("block", block_structure=[32, 8])),
    "fp8-channel": Fp8(fp8("channel"), scale_name="weight_scale"),
    "fp8-tensor": Fp8(fp8("tensor")),
    "float-channel": CompressedTensors(fp8("channel"), format="float-quantized"),
    "float-tensor": CompressedTensors(fp8("tensor"), format="float-quantized"),
    "float-block": CompressedTensors(
        fp8("block", block_structure=[16, 8]), format="float-quantized"
    ),
    "int-channel": CompressedTensors(ints(8), format="int-quantized"),
    "int-zeros": CompressedTensors(ints(8, 8, zeros=True), format="int-quantized"),
    "pack": CompressedTensors(ints(4, 8)),
    "pack-zeros": CompressedTensors(ints(4, 8, zeros=True)),
    "pack-channel-zeros": CompressedTensors(ints(4, zeros=True)),
    "pack-8-zeros": CompressedTensors(ints(8, 8, zeros=True)),
    "pack-ordered": CompressedTensors(ints(4, 8), ordered=True),
    "awq": Awq(ints(4, 8, zeros=True)),
    "gptq": Gptq(ints(4, 8)),
    "gptq-channel": Gptq(ints(4)),
    "gptq-ordered": Gptq(ints(4, 8, zeros=True), ordered=True),
    "gptq-v2": Gptq(ints(4, 8, zeros=True), version="gptq_v2"),
    "gptq-8-ordered": Gptq(ints(8, 8, zeros=True), ordered=True),
}
RECIPES["mixed"] = Mixed(
    {
        r".*(q_proj|gate_proj|in_proj_qkv|lm_head)": RECIPES["float-channel"],
        r".*(v_proj|up_proj|fc1)": RECIPES["pack-zeros"],
        r".*(o_proj|out_proj|fc2)": RECIPES["int-channel"],
        r".*(down_proj)": CompressedTensors(ints(8, 4)),
    }
)
