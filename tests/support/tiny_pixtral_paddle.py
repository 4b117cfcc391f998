"""Tiny checkpoints of Mistral 3, LightOnOCR and PaddleOCR-VL."""

import json
from functools import partial

import transformers
from tokenizers import processors

from tests.support import templates
from tests.support.tiny import _TEXT, _rope, _save, byte_tokenizer

# It writes the start token itself, and moves a lone image in front of a lone text.
_MISTRAL_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
{%- set parts = message.content %}
{%- if parts is string %}{% set parts = [{'type': 'text', 'text': parts}] %}{% endif %}
{{- '[INST]' if message.role != 'assistant' }}
{%- for part in (parts | sort(attribute='type') if parts | length == 2 else parts) %}
{{- part.text if part.type == 'text' else '[IMG]' }}
{%- endfor %}
{{- eos_token if message.role == 'assistant' else '[/INST]' }}
{%- endfor %}"""
# It shows only lists of parts, and a message's images before all of its text.
_PADDLE_TEMPLATE = """\
{{- cls_token }}
{%- for message in messages %}
{{- message.role + ': ' }}
{%- for part in message.content if part.type == 'image' %}
{{- '<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>' }}
{%- endfor %}
{%- for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}
{{- eos_token if message.role == 'assistant' else '\\n' }}
{%- endfor %}
{{- 'assistant: ' if add_generation_prompt }}"""

_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0},
}
# The eps is large because the projector's norm takes it too, and the tower's norms do not.
_MISTRAL = {"model_type": "mistral", "sliding_window": 50, "rms_norm_eps": 1e-2}
_MINISTRAL = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 128.0,
        "original_max_position_embeddings": 16,
        "max_position_embeddings": 2048,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}


def _save_pixtral_processor(folder):
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 72}, patch_size=4)
    images.save_pretrained(folder)
    layout = {"patch_size": 4, "spatial_merge_size": 2}
    (folder / "processor_config.json").write_text(json.dumps(layout))
    return folder


def write_mistral3(folder, text, activation, tied):
    markers = ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = byte_tokenizer(["<s>", "</s>", *markers])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    config = transformers.Mistral3Config(
        text_config=_TEXT | {"vocab_size": tokenizer.get_vocab_size(), **text},
        vision_config=_VISION | {"hidden_act": activation},
        image_token_index=tokenizer.token_to_id("[IMG]"),
        tie_word_embeddings=tied,
    )
    _save(folder, config, tokenizer, _MISTRAL_TEMPLATE, bos_token="<s>", eos_token="</s>")
    return _save_pixtral_processor(folder)


def write_lighton_ocr(folder):
    tokens = {
        "eos_token": "<|im_end|>",
        "image_token": "<|image_pad|>",
        "image_break_token": "<|vision_pad|>",
        "image_end_token": "<|vision_end|>",
    }
    tokenizer = byte_tokenizer(["<|im_start|>", "<|vision_start|>", *tokens.values()])
    config = transformers.LightOnOcrConfig(
        text_config=_TEXT | {"vocab_size": tokenizer.get_vocab_size(), "head_dim": 32},
        vision_config=_VISION | {"hidden_act": "silu"},
        image_token_id=tokenizer.token_to_id("<|image_pad|>"),
    )
    _save(folder, config, tokenizer, templates.QWEN2, **tokens)
    return _save_pixtral_processor(folder)


def write_paddleocr_vl(folder):
    tokens = {
        "cls_token": "<|begin_of_sentence|>",
        "eos_token": "</s>",
        "image_token": "<|IMAGE_PLACEHOLDER|>",
    }
    tokenizer = byte_tokenizer(["<|IMAGE_START|>", "<|IMAGE_END|>", *tokens.values()])
    text = {"vocab_size": tokenizer.get_vocab_size(), "head_dim": 32, **_rope([4, 6, 6])}
    config = transformers.PaddleOCRVLConfig(
        text_config=_TEXT | text | {"tie_word_embeddings": False},
        vision_config=_VISION | {"image_size": 30, "layer_norm_eps": 1e-2},
        image_token_id=tokenizer.token_to_id("<|IMAGE_PLACEHOLDER|>"),
        tie_word_embeddings=False,
    )
    _save(folder, config, tokenizer, _PADDLE_TEMPLATE, **tokens)
    images = {"min_pixels": 16 * 16, "max_pixels": 64 * 64, "patch_size": 4}
    transformers.PaddleOCRVLImageProcessorPil(**images).save_pretrained(folder)
    return folder


WRITERS = {
    "mistral3": partial(write_mistral3, text=_MISTRAL, activation="gelu", tied=False),
    "ministral3": partial(write_mistral3, text=_MINISTRAL, activation="silu", tied=True),
    "lighton_ocr": write_lighton_ocr,
    "paddleocr_vl": write_paddleocr_vl,
}
