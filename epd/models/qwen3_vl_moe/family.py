"""Qwen3-VL's tower and token layout, on a decoder with experts."""

from epd.layers.stack import DecoderConfig
from epd.models.qwen3_moe.family import sparse_layers
from epd.models.qwen3_vl.family import MROPE, Qwen3Vl
from epd.models.text_config import TextConfig

_TEXT_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e5,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}


class Qwen3VlMoe(Qwen3Vl):
    def _read_decoder(self) -> DecoderConfig:
        text = TextConfig(self.config, _TEXT_DEFAULTS)
        text.keys.allow_only("norm_topk_prob", True)  # transformers always renormalises
        layers = sparse_layers(text, text.attention(MROPE, qk_norm=text.norm))
        return text.decoder(layers, deepstack=len(self.vision["deepstack_visual_indexes"]))
