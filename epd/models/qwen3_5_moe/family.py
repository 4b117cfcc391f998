"""Qwen3.5 with routed experts and a shared expert in every layer."""

from dataclasses import replace

from epd.layers.mlp import Mlp
from epd.layers.stack import DecoderConfig
from epd.models.checkpoint import Settings
from epd.models.qwen3_5.decoder import TEXT_DEFAULTS, hybrid_decoder
from epd.models.qwen3_5.family import Qwen35, Qwen35Text
from epd.models.qwen3_moe.family import read_experts
from epd.models.text_config import TextConfig

_TEXT_DEFAULTS = TEXT_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


class Qwen35Moe(Qwen35):
    @staticmethod
    def decoder_of(config: Settings, has_tower: bool) -> DecoderConfig:
        text = TextConfig(config, _TEXT_DEFAULTS)
        # transformers ignores these keys of Qwen3, and computes as if they had these values.
        text.keys.allow_only("norm_topk_prob", True)
        text.keys.allow_only("decoder_sparse_step", 1)
        text.keys.allow_only("mlp_only_layers", [])
        shared = Mlp(text.keys["shared_expert_intermediate_size"])
        return hybrid_decoder(text, replace(read_experts(text), shared=shared), has_tower)


class Qwen35MoeText(Qwen35Text):
    with_tower = Qwen35Moe
