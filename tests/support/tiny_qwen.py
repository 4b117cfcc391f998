"""Tiny checkpoints of the Qwens that have Gated DeltaNet or experts."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support import templates
from tests.support.tiny import _rope, _write_qwen, write_text_only

_VISION = {
    "hidden_size": 32,
    "intermediate_size": 44,
    "out_hidden_size": 64,
    "num_position_embeddings": 36,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    **_rope([6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.5),
}
_HYBRID_EXPERTS = {
    **_HYBRID,
    **_EXPERTS,
    "shared_expert_intermediate_size": 80,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    **_rope([3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25),
}

# Like Qwen3.5's, it opens the thought itself, and drops the thoughts of earlier turns.
_THINKING = (
    templates._SHOW
    + """\
{%- for message in messages %}
{%- set content = show(message.content) %}
{%- if message.role == 'assistant' %}
{%- set content = content.split('</think>')[-1].lstrip() %}
{%- endif %}
{{- '<|im_start|>' + message.role + '\\n' + content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"""
)


def edit(path, keys, section=None):
    """Set `keys` in a JSON file: under `section`, if the file has it."""
    values = json.loads(path.read_text())
    values.get(section, values).update(keys)
    path.write_text(json.dumps(values))


def _lengthen_memory(folder):
    """Have the heads forget over one token to hundreds, so that a wrong state shows for long.

    This also centres on 0 the weights of the norms that multiply by 1 + weight.
    """
    weights = load_file(path := folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weights[name] = weight + torch.linspace(-6, 1, len(weight)).roll(3)
        elif name.endswith("dt_bias"):
            weights[name] = weight * 10
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            weights[name] = weight - 1
    save_file({name: w.clone() for name, w in weights.items()}, path, {"format": "pt"})
    return folder


def write_qwen3_5(folder, kind=transformers.Qwen3_5Config, text=_HYBRID, **more):
    _write_qwen(folder, kind, _THINKING, text, _VISION, **more)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(path)
    return _lengthen_memory(folder)


def write_qwen3_5_text(folder, experts):
    kind = transformers.Qwen3_5MoeTextConfig if experts else transformers.Qwen3_5TextConfig
    text = _HYBRID_EXPERTS if experts else _HYBRID
    return _lengthen_memory(write_text_only(folder, kind, **text))


def write_qwen3_vl_moe(folder):
    text = {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "tie_word_embeddings": False,
        **_EXPERTS,
        **_rope([6, 5, 5], mrope_interleaved=True),
    }
    vision = _VISION | {"deepstack_visual_indexes": [0, 1]}
    return _write_qwen(folder, transformers.Qwen3VLMoeConfig, templates.QWEN3, text, vision)


def write_qwen3_moe(folder, **more):
    return write_text_only(folder, transformers.Qwen3MoeConfig, head_dim=32, **_EXPERTS | more)


WRITERS = {
    "qwen3_5": partial(write_qwen3_5, tie_word_embeddings=True),
    "qwen3_5_moe": partial(write_qwen3_5, kind=transformers.Qwen3_5MoeConfig, text=_HYBRID_EXPERTS),
    "qwen3_vl_moe": write_qwen3_vl_moe,
    "qwen3_moe": write_qwen3_moe,
}
