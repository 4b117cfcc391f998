"""Small seeded checkpoints, written by transformers, whose answers depend on every input."""

import json
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import templates

TILE = 32
TILE_TOKENS = 16

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_QWEN_TOKENS = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
_QWEN_VISION = {"depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_PATCHES = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}


def byte_tokenizer(special_tokens):
    """A token for each byte, so that most characters beyond ASCII span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def randomise(model):
    """Default weights are so small that position and pixels would barely reach the logits."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.dim() == 1:
            weight.data = values * 0.1 + name.endswith("weight")
        else:
            loud = "embed_tokens" in name and not model.config.tie_word_embeddings
            weight.data = values * (1.0 if loud else 1.5 / weight[0].numel() ** 0.5)
    return model


def auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _save(folder, config, tokenizer, template, **tokens):
    model = randomise(auto_class(config).from_config(config))
    model.generation_config.eos_token_id = tokenizer.token_to_id(tokens["eos_token"])
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **tokens
    ).save_pretrained(folder)


def write_smolvlm(folder):
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    markers = ["<fake_token_around_image>", "<global-img>", "<image>", *cells]
    tokenizer = byte_tokenizer(["<|im_start|>", "<end_of_utterance>", *markers])
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), **_TEXT},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": TILE,
            "patch_size": 4,
        },
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=0,
    )
    _save(folder, config, tokenizer, templates.SMOLVLM, eos_token="<end_of_utterance>")
    transformers.SmolVLMImageProcessorPil(
        size={"longest_edge": 4 * TILE},
        max_image_size={"longest_edge": TILE},
    ).save_pretrained(folder)
    edge = {"longest_edge": TILE}
    video = {"size": edge, "max_image_size": edge, "fps": 1, "num_frames": 8}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TILE_TOKENS}))
    return folder


def _write_qwen(folder, kind, template, text, vision, **more):
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in _QWEN_TOKENS])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    ids = {
        f"{name.removesuffix('_pad')}_token_id": tokenizer.token_to_id(f"<|{name}|>")
        for name in _QWEN_TOKENS[2:]
    }
    # As published, the embedding table has more rows than the tokenizer has tokens.
    text = _TEXT | {"vocab_size": 271, "bos_token_id": None, "eos_token_id": None} | text
    config = kind(text_config=text, vision_config=_QWEN_VISION | vision, **ids, **more)
    _save(folder, config, tokenizer, template, eos_token="<|im_end|>")
    size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    transformers.Qwen2VLImageProcessorPil(size=size, **_QWEN_PATCHES).save_pretrained(folder)
    video = json.loads((folder / "preprocessor_config.json").read_text())
    del video["image_processor_type"]
    video["size"]["longest_edge"] *= 2
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    return folder


def _rope(section, **more):
    """A low theta, so that every axis has frequencies that matter at these lengths."""
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 50.0,
            "mrope_section": section,
            **more,
        }
    }


def write_qwen2_vl(folder):
    vision = {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
    return _write_qwen(
        folder, transformers.Qwen2VLConfig, templates.QWEN2, _rope([2, 3, 3]), vision
    )


def write_qwen2_5_vl(folder):
    vision = {
        "hidden_size": 32,
        "intermediate_size": 44,
        "out_hidden_size": 64,
        "window_size": 24,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    }
    kind, text = transformers.Qwen2_5_VLConfig, _rope([2, 3, 3])
    return _write_qwen(folder, kind, templates.QWEN2, text, vision, tie_word_embeddings=True)


def write_qwen3_vl(folder):
    text = {"head_dim": 32, "num_hidden_layers": 3, **_rope([6, 5, 5], mrope_interleaved=True)}
    vision = {
        "hidden_size": 32,
        "intermediate_size": 44,
        "out_hidden_size": 64,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0, 1],
    }
    return _write_qwen(folder, transformers.Qwen3VLConfig, templates.QWEN3, text, vision)


def write_llava_next(folder, decoder="mistral", side=24, patch=6):
    tokenizer = byte_tokenizer(["<s>", "</s>", "<image>"])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    pinpoints = [
        [side * rows, side * columns] for rows, columns in [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
    ]
    text = {"model_type": decoder, "vocab_size": tokenizer.get_vocab_size(), **_TEXT}
    config = transformers.LlavaNextConfig(
        text_config=text | ({"sliding_window": None} if decoder == "mistral" else {}),
        vision_config={
            "model_type": "clip_vision_model",
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "image_size": side,
            "patch_size": patch,
        },
        image_token_index=tokenizer.token_to_id("<image>"),
        image_grid_pinpoints=pinpoints,
    )
    _save(folder, config, tokenizer, templates.LLAVA, bos_token="<s>", eos_token="</s>")
    transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": side},
        crop_size={"height": side, "width": side},
        image_grid_pinpoints=pinpoints,
    ).save_pretrained(folder)
    layout = {
        "patch_size": patch,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    (folder / "processor_config.json").write_text(json.dumps(layout))
    return folder


def write_text_only(folder, kind, **more):
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>"])
    ids = {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": None, "eos_token_id": None}
    _save(folder, kind(**_TEXT | ids | more), tokenizer, templates.TEXT, eos_token="<|im_end|>")
    return folder


TEXT_WRITERS = {
    "llama": partial(write_text_only, kind=transformers.LlamaConfig, tie_word_embeddings=True),
    "qwen2": partial(write_text_only, kind=transformers.Qwen2Config),
    "qwen3": partial(write_text_only, kind=transformers.Qwen3Config, head_dim=32),
}
WRITERS = {
    "smolvlm": write_smolvlm,
    "qwen2_vl": write_qwen2_vl,
    "qwen2_5_vl": write_qwen2_5_vl,
    "qwen3_vl": write_qwen3_vl,
    "llava_mistral": write_llava_next,
    "llava_llama": partial(write_llava_next, decoder="llama"),
}
QWENS = [name for name in WRITERS if name.startswith("qwen")]
