"""Write quantised checkpoints and LoRA adapters with torch alone, from transformers' model."""

import json
from contextlib import ExitStack, contextmanager

import torch
from safetensors.torch import save_file

from epd.kernels.rounding import to_four_bits
from epd.layers.sensitivity import bears_four_bits

_GROUP = 128
_FP8_MOST = 448
RANK = 16


def _linear_layers(model):
    layers = model.named_modules()
    return {n: m for n, m in layers if isinstance(m, torch.nn.Linear) and n != "lm_head"}


def fp8_blocks(weight):
    """Each format gives its config, a module's tensors, and the matrix that those stand for."""
    blocks = weight.unflatten(1, (-1, _GROUP)).unflatten(0, (-1, min(_GROUP, len(weight))))
    scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MOST
    values = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": values.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    config = {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}
    return config, tensors, (values.float() * scales).view(weight.shape)


def fp8_channels(weight):
    scales = weight.abs().amax(1, keepdim=True) / _FP8_MOST
    values = (weight / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": values, "weight_scale": scales}
    return {"quant_method": "fp8"}, tensors, values.float() * scales


def gptq(weight):
    groups = weight.unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    levels = (groups / scales).round().clamp(-8, 7)
    zeros = torch.full_like(scales[..., 0].T, 7)  # GPTQ stores the middle level less one
    tensors = {
        "qweight": _words(levels.flatten(1) + 8).T,
        "qzeros": _words(zeros),
        "scales": scales[..., 0].T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // _GROUP,
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    return config, tensors, (levels * scales).flatten(1)


def _words(levels):
    """Each row's four-bit values in int32 words, the first in the lowest bits."""
    shifts = torch.arange(0, 32, 4, device=levels.device)
    return (levels.long().unflatten(1, (-1, 8)) << shifts).sum(2).to(torch.int32)


@torch.no_grad()
def quantize(model, folder, pack):
    """Replace the weights in `folder` with packed ones, and give `model` the same values."""
    tensors = model.state_dict()
    for name, layer in _linear_layers(model).items():
        config, packed, twin = pack(tensors.pop(f"{name}.weight").float())
        tensors |= {f"{name}.{key}": value for key, value in packed.items()}
        layer.weight.copy_(twin)
    _save(tensors, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


@torch.no_grad()
def round_as_int4(model):
    """Give `model` the values that `--quantization int4` rounds its matrices to."""
    shape = model.config.hidden_size, model.config.num_hidden_layers
    for name, layer in _linear_layers(model).items():
        if bears_four_bits(name, name.endswith(("gate_proj", "up_proj")), *shape):
            layer.weight.copy_(to_four_bits(layer.weight.cpu()).dequantize())


def write_adapter(model, folder, seed):
    """An adapter in PEFT's format on every linear layer. Returns each layer's A and B."""
    generator, pairs, tensors = torch.Generator().manual_seed(seed), {}, {}
    for name, layer in _linear_layers(model).items():
        a = torch.randn(RANK, layer.in_features, generator=generator) * layer.in_features**-0.5
        b = torch.randn(layer.out_features, RANK, generator=generator) * RANK**-0.5 / 2
        pairs[layer] = a, b
        prefix = f"base_model.model.{name}"
        tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    folder.mkdir()
    _save(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return pairs


@contextmanager
def adapted(pairs):
    """Within this, transformers' layers add their adapter's product to their output."""

    def add(layer, inputs, output):
        a, b = (matrix.to(output) for matrix in pairs[layer])
        return output + inputs[0] @ a.T @ b.T

    with ExitStack() as hooks:
        for layer in pairs:
            hooks.enter_context(layer.register_forward_hook(add))
        yield


def _save(tensors, path):
    save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
