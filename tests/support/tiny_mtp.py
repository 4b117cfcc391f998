"""Add a layer for multi-token prediction to a tiny Qwen3.5, under the published names."""

import shutil

import torch
from safetensors.torch import load_file, save_file

_LAYER = "model.language_model.layers.1."  # the tiny models' layer with full attention
_OUTPUTS = "o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj"


def with_mtp(model, folder, is_good):
    """If the layer `is_good`, it mostly drafts the model's token. Otherwise it is random.

    For that, every layer's output is made small, so that the next token follows mostly from the
    last one's embedding, which the layer passes on.
    """
    shutil.copytree(model.folder, folder)
    weights, generator = load_file(path := folder / "model.safetensors"), torch.Generator()

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    for name in [name for name in weights if name.startswith(_LAYER)]:
        own = noise(*weights[name].shape) * weights[name].std()
        weights[name.replace(_LAYER, "mtp.layers.0.")] = own
    width = len(final := weights["model.language_model.norm.weight"])
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"mtp.{name}.weight"] = noise(width) * (0.02 if is_good else 0.3)
    weights["mtp.fc.weight"] = noise(width, 2 * width) / width**0.5
    if is_good:
        weights["mtp.fc.weight"] = torch.eye(width, 2 * width) + weights["mtp.fc.weight"] * 0.02
        weights["mtp.norm.weight"] = final.clone()
        for name in filter(lambda name: name.endswith(_OUTPUTS), weights):
            weights[name] *= 0.03
    save_file(weights, path, {"format": "pt"})
    return folder
