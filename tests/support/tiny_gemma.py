"""Small seeded Gemma checkpoints, whose windows are much shorter than a prompt or an image."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from tokenizers import processors

from tests.support.tiny import auto_class, byte_tokenizer

WINDOW = 24
PATCH, POOL = 2, 3

_WINDOWED, _FULL = "sliding_attention", "full_attention"
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "sliding_window": WINDOW,
    "layer_types": [_WINDOWED, _WINDOWED, _FULL],
}
_GEMMA3_TEXT = _TEXT | {
    "layer_types": [_WINDOWED, _FULL, _WINDOWED],
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        _WINDOWED: {"rope_type": "default", "rope_theta": 50.0},
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    },
}
_GEMMA4_TEXT = _TEXT | {
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 1e-2,  # large enough to show where a scale comes before a norm
    "rope_parameters": {
        _WINDOWED: {"rope_type": "default", "rope_theta": 50.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
    },
}
_E_TEXT = _GEMMA4_TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [_WINDOWED, _FULL, _WINDOWED, _WINDOWED, _FULL],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
}
_LARGE_TEXT = _GEMMA4_TEXT | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
_PATCHES = {"patch_size": PATCH, "pooling_kernel_size": POOL}
_VISION = _PATCHES | {
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "position_embedding_size": 1120 * POOL,
}

_GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
# Like the published ones, it prints the start token, and calls the assistant "model".
_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
{{- 'START' + message.role | replace('assistant', 'model') + '\\n' }}
{%- if message.content is string %}{{ message.content | trim }}{% else %}
{%- for part in message.content %}
{{- part.text | trim if part.type == 'text' else 'IMAGE' if part.type == 'image' else '<|video|>' }}
{%- endfor %}
{%- endif %}
{{- 'END\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'STARTmodel\\n' }}{% endif %}"""


def _randomise(model):
    """Also the buffers that are saved: with their defaults, leaving one out would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        values = torch.randn(weight.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            values = (1.5 + 0.3 * values) * (-1 if name.endswith("_min") else 1)
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and "Gemma4" in type(model).__name__:
            values = 0.5 + 0.1 * values  # Gemma 4 has no other scale on its attention scores
        elif weight.dim() == 1:
            values = 0.2 * values + (not name.endswith("bias"))
        else:
            values *= 1.5 / (weight[0].numel() if weight.dim() == 4 else weight.shape[-1]) ** 0.5
        weight.copy_(values)
    return model


def _tokenizer(start, end, slot, named):
    tokenizer = byte_tokenizer(["<pad>", "<eos>", "<bos>", start, end, *named.values()])
    first = [("<bos>", tokenizer.token_to_id("<bos>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_TEMPLATE.replace("START", start).replace("END", end).replace("IMAGE", slot),
        extra_special_tokens=named,
        **{f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")},
    )


def _text_ids(tokenizer):
    names = ("pad_token_id", "eos_token_id", "bos_token_id")
    return {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in names}


def _save(folder, config, tokenizer, **processor):
    model = _randomise(auto_class(config).from_config(config))
    if config.model_type == "gemma4_unified":
        # Only with a static cache does transformers give Unified the masks of the other Gemma 4
        # models. Otherwise an image sees itself in the full layers too, and beyond the window.
        model.generation_config.cache_implementation = "static"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if processor:
        (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def write_gemma3(folder, sees=True):
    tokenizer = _tokenizer("<start_of_turn>", "<end_of_turn>", "<start_of_image>", _GEMMA3_TOKENS)
    text = json.loads(json.dumps(_GEMMA3_TEXT)) | _text_ids(tokenizer)
    if not sees:  # as published, the placeholder lies beyond the embedding table
        text["vocab_size"] -= 1
        return _save(folder, transformers.Gemma3TextConfig(**text), tokenizer)
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 56,
            "patch_size": 4,
            "vision_use_head": False,
        },
        mm_tokens_per_image=49,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in _GEMMA3_TOKENS},
    )
    transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56}).save_pretrained(folder)
    return _save(folder, config, tokenizer, image_seq_length=49)


def write_gemma4(folder, text, vision=None, kind="Gemma4"):
    tokenizer = _tokenizer("<|turn>", "<turn|>", "<|image|>", _GEMMA4_TOKENS)
    text = text | _text_ids(tokenizer) | {"vocab_size_per_layer_input": len(tokenizer)}
    if not vision:
        return _save(folder, getattr(transformers, f"{kind}TextConfig")(**text), tokenizer)
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _GEMMA4_TOKENS}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision, **ids)
    processor = _PATCHES | {"max_soft_tokens": 70}
    video = processor | {"num_frames": 4}
    return _save(folder, config, tokenizer, image_processor=processor, video_processor=video)


WRITERS = {
    "gemma3": write_gemma3,
    "gemma4_e": partial(write_gemma4, text=_E_TEXT, vision=_VISION | {"use_clipped_linears": True}),
    "gemma4_experts": partial(
        write_gemma4, text=_LARGE_TEXT | _EXPERTS, vision=_VISION | {"standardize": True}
    ),
    "gemma4_unified": partial(
        write_gemma4,
        text=_LARGE_TEXT,
        vision=_PATCHES | {"mm_embed_dim": 48, "output_proj_dims": 48},
        kind="Gemma4Unified",
    ),
}
# These have no part that the ones above lack, so they are not served in every topology.
VARIANTS = {
    "gemma3_text": partial(write_gemma3, sees=False),
    "gemma4_text": partial(write_gemma4, text=_E_TEXT),
    "gemma4_unified_text": partial(write_gemma4, text=_LARGE_TEXT, kind="Gemma4Unified"),
    "gemma4_dense": partial(
        write_gemma4, text=_LARGE_TEXT | {"hidden_size_per_layer_input": 0}, vision=_VISION
    ),
}


def gemma_processor(model, model_type, with_video):
    """`with_video` needs torchvision, and also gives Unified its own image processor."""
    kind = model_type.title().replace("_", "")
    cls = getattr(transformers, f"{kind}Processor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    settings = json.loads(Path(model, "processor_config.json").read_text())
    if kind == "Gemma3":
        images = transformers.Gemma3ImageProcessorPil.from_pretrained(model)
        return cls(images, tokenizer, tokenizer.chat_template, **settings)
    images, videos = transformers.Gemma4ImageProcessorPil, None
    if kind == "Gemma4Unified":
        images = transformers.Gemma4UnifiedImageProcessor if with_video else _unified_images()
    if with_video:
        videos = getattr(transformers, f"{kind}VideoProcessor")(**settings["video_processor"])
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        images = images(**settings["image_processor"])
        return cls(None, images, tokenizer, videos, tokenizer.chat_template)


def _unified_images():
    """Unified's image processor, without the torchvision that transformers' own needs."""

    class Images(transformers.Gemma4ImageProcessorPil):
        def aspect_ratio_preserving_resize(self, image, **sizes):
            size = super().aspect_ratio_preserving_resize(image, **sizes).shape[1:]
            pixels = torch.from_numpy(image.copy())[None]
            return F.interpolate(pixels, size, mode="bicubic", antialias=True)[0].numpy()

        def _preprocess(self, images, patch_size, pooling_kernel_size, **options):
            side = patch_size * pooling_kernel_size
            return super()._preprocess(images, patch_size=side, pooling_kernel_size=1, **options)

    return Images
