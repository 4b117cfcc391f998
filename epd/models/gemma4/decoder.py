"""Read Gemma 4's decoder from its config."""

from collections.abc import Mapping, Sequence
from typing import Any

from epd.errors import ModelError
from epd.layers.attention import Attention
from epd.layers.experts import Experts
from epd.layers.stack import DecoderConfig
from epd.models.checkpoint import Settings
from epd.models.gemma3.decoder import (
    FULL,
    GEMMA_DEFAULTS,
    WINDOWED,
    gelu_mlp,
    layer_types,
    window_of,
)
from epd.models.gemma4.layers import Gemma4Decoder, Gemma4Layer
from epd.models.rope_config import read_rope
from epd.models.text_config import TextConfig

TEXT_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "rope_parameters": {
        WINDOWED: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
UNIFIED_TEXT_DEFAULTS = TEXT_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def read_decoder(
    config: Settings, defaults: Mapping[str, Any], placeholder_ids: Sequence[int] = ()
) -> DecoderConfig:
    text = TextConfig(config, defaults)
    keys = text.keys
    keys.allow_only("use_bidirectional_attention", "vision")
    keys.allow_only("rope_scaling")
    if per_layer_width := keys["hidden_size_per_layer_input"]:
        keys.allow_only("vocab_size_per_layer_input", keys["vocab_size"])
    # For this key null means causal, and not the default.
    given = config.get("text_config") or config
    both_ways = bool(placeholder_ids and {**defaults, **given}.get("use_bidirectional_attention"))
    kinds = [*layer_types(text, period=6)[:-1], FULL]  # transformers forces the last one too
    layers = [_layer(text, kinds, index, both_ways) for index in range(len(kinds))]
    usual = text.decoder(
        layers,
        embedding_scale=keys["hidden_size"] ** 0.5,
        logit_cap=keys.get("final_logit_softcapping"),
    )
    return Gemma4Decoder(
        **vars(usual),
        per_layer_width=per_layer_width,
        placeholder_ids=tuple(placeholder_ids),
        pad_id=keys["pad_token_id"],
    )


def _layer(text: TextConfig, kinds: list[str], index: int, both_ways: bool) -> Gemma4Layer:
    keys, kind = text.keys, kinds[index]
    shape, source = _head_shape(keys, kind, index), _kv_source(keys, kinds, index)
    if source is not None and shape != _head_shape(keys, kind, source):
        raise ModelError(
            f"{keys.source}: per_layer_config gives layer {index} other heads than layer {source}, "
            "whose KV it reads."
        )
    rope = keys.section("rope_parameters").section(kind).with_defaults()
    is_proportional = rope.get("rope_type") == "proportional"
    attention = Attention(
        heads=keys["num_attention_heads"],
        kv_heads=shape["num_key_value_heads"],
        head_dim=shape["head_dim"],
        rope=read_rope(keys, shape["head_dim"], parameters=rope, partial=is_proportional),
        scale=1.0,
        window=window_of(text, kind),
        bidirectional=both_ways and kind == WINDOWED,
        kv_source=source,
        qk_norm=text.norm,
        value_norm=True,
        values_from_keys=kind == FULL and bool(keys.get("attention_k_eq_v")),
    )
    is_double = source is not None and keys.get("use_double_wide_mlp")
    return Gemma4Layer(attention, gelu_mlp(keys, 2 if is_double else 1), text.norm, _experts(keys))


def _head_shape(keys: Settings, kind: str, index: int) -> dict[str, int]:
    """Newer configs list the layers that differ. Older ones have keys for the full layers."""
    shape = {key: keys[key] for key in _PER_LAYER_KEYS}
    if "per_layer_config" in keys:
        listed = keys.section("per_layer_config")
        for number in (number for number in listed if number.lstrip("0") == str(index or "")):
            own = listed.section(number).with_defaults()
            for unknown in own.keys() - _PER_LAYER_KEYS:
                own.allow_only(unknown, keys.get(unknown), [])
            shape |= {key: own[key] for key in own.keys() & _PER_LAYER_KEYS}
    elif kind == FULL:
        shape["head_dim"] = keys["global_head_dim"]
        if keys.get("attention_k_eq_v") and "num_global_key_value_heads" in keys:
            shape["num_key_value_heads"] = keys["num_global_key_value_heads"]
    return shape


def _kv_source(keys: Settings, kinds: list[str], index: int) -> int | None:
    """The last layers store no KV. Each reads that of the last layer of its kind that does."""
    storing = len(kinds) - keys["num_kv_shared_layers"]
    if index < storing:
        return None
    if not (sources := [n for n in range(storing) if kinds[n] == kinds[index]]):
        raise ModelError(
            f"{keys.source}: num_kv_shared_layers leaves no {kinds[index]} layer that stores KV."
        )
    return sources[-1]


def _experts(keys: Settings) -> Experts | None:
    if not keys.get("enable_moe_block"):
        return None
    return Experts(
        count=keys["num_experts"],
        top_k=keys["top_k_experts"],
        width=keys["moe_intermediate_size"],
        activation="gelu_tanh",
    )
