"""Qwen3.5's layers: Gated DeltaNet in most, and attention with an output gate in the others."""

from dataclasses import replace

from epd.errors import ModelError
from epd.layers.attention import Attention
from epd.layers.delta_net import GatedDeltaNet
from epd.layers.norm import RmsNorm
from epd.layers.stack import DecoderConfig, FeedForward, Layer, Mixer
from epd.models.checkpoint import Settings
from epd.models.rope_config import Mrope, read_rope
from epd.models.text_config import TextConfig

TEXT_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MROPE = Mrope((11, 11, 10), interleaved=True)


def hybrid_decoder(text: TextConfig, feed_forward: FeedForward, has_tower: bool) -> DecoderConfig:
    text.keys.allow_only("per_layer_config", {})
    norm = RmsNorm(text.norm.eps, offset=1)
    mixers: dict[str, Mixer] = {
        "linear_attention": _delta_net(text.keys),
        "full_attention": _gated_attention(text, norm, has_tower),
    }
    kinds = _layer_types(text)
    for kind in kinds:
        Settings({"layer_types": kind}, text.keys.source).allow_only("layer_types", *mixers)
    layers = {kind: Layer(mixer, feed_forward, norm) for kind, mixer in mixers.items()}
    return text.decoder([layers[kind] for kind in kinds], mtp_layer=layers["full_attention"])


def _layer_types(text: TextConfig) -> list[str]:
    keys, count = text.keys, text.layer_count
    if "layer_types" not in keys:
        if (every := keys["full_attention_interval"]) < 1:
            raise ModelError(f"{keys.source}: full_attention_interval must be at least 1.")
        return ["linear_attention" if (n + 1) % every else "full_attention" for n in range(count)]
    if len(kinds := list(keys["layer_types"])) != count:
        raise ModelError(
            f"{keys.source} has {len(kinds)} layer_types, but num_hidden_layers is {count}."
        )
    return kinds


def _delta_net(keys: Settings) -> GatedDeltaNet:
    keys.allow_only("output_gate_type", "silu", "swish")  # two names for one function
    key_heads, value_heads = keys["linear_num_key_heads"], keys["linear_num_value_heads"]
    if key_heads < 1 or value_heads % key_heads:
        raise ModelError(
            f"{keys.source}: linear_num_value_heads is {value_heads}, but must be a multiple of "
            f"linear_num_key_heads, which is {key_heads}."
        )
    return GatedDeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=keys["linear_key_head_dim"],
        value_dim=keys["linear_value_head_dim"],
        conv_width=keys["linear_conv_kernel_dim"],
        norm_eps=keys["rms_norm_eps"],
    )


def _gated_attention(text: TextConfig, norm: RmsNorm, has_tower: bool) -> Attention:
    keys = text.keys
    keys.allow_only("attn_output_gate", True)
    keys.allow_only("use_sliding_window", False)
    rope = read_rope(keys, keys["head_dim"], _MROPE, partial=True)
    if not has_tower:  # text has the same position on all three axes, which is plain RoPE
        rope = replace(rope, axes=None)
    return text.attention(rope=rope, qk_norm=norm, output_gate=True)
