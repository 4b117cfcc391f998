"""Checkpoints of published shapes with seeded weights. Speed does not depend on the values."""

import itertools
import os
import string
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import templates

CONFIGS = {
    # The published decoder, without its tower.
    "qwen3.5-0.8b": transformers.Qwen3_5TextConfig(
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    ),
    # Qwen3-30B-A3B at half the width and a quarter of the depth: 2.2 billion weights.
    "experts": transformers.Qwen3MoeConfig(
        vocab_size=151_936,
        hidden_size=1024,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=2,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=384,
        norm_topk_prob=True,
    ),
}
_START, _END = "<|im_start|>", "<|im_end|>"


def empty_model(name):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)


def checkpoint(name):
    """Its folder, which is written on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd" / "seeded"
    if not (folder := cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _write(name, written := Path(scratch) / name)
            written.rename(folder)
    return folder


def _write(name, folder):
    model, generator = empty_model(name).to_empty(device="cpu"), torch.Generator().manual_seed(0)
    model.tie_weights()
    for key, weight in model.named_parameters():
        # Large embeddings keep tokens distinct in every layer, so they spread over the experts.
        loud = "embed_tokens" in key and not model.config.tie_word_embeddings
        bound = (3 if loud else 3 / weight.shape[-1]) ** 0.5
        weight.data.uniform_(-bound, bound, generator=generator).add_(weight.dim() == 1)
    tokenizer = _tokenizer(model.config.vocab_size)
    model.generation_config.eos_token_id = tokenizer.token_to_id(_END)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=templates.TEXT, eos_token=_END
    ).save_pretrained(folder)


def _tokenizer(size):
    """Prompts become bytes. The other tokens are words, so that any answer streams as text."""
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(size - 2), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    return tokenizer
