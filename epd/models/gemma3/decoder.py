"""Gemma 3's decoder, and the parts of it that Gemma 4 keeps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.errors import ConfigError, ModelError
from epd.layers.attention import Attention
from epd.layers.mlp import Mlp
from epd.layers.norm import RmsNorm
from epd.layers.stack import DecoderConfig, Layer
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.rope_config import read_rope
from epd.models.text_config import TextConfig

if TYPE_CHECKING:
    from epd.kernels.ops import CacheLayer, Value
    from epd.layers.graph import Graph

FULL, WINDOWED = "full_attention", "sliding_attention"
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_parameters": {},
}


@dataclass(frozen=True)
class GemmaLayer(Layer):
    """Attention and the feed-forward each have a norm after them, as well as one before."""

    def emit(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        x = graph.add(x, self.attend(graph, weights, x, cache))
        return graph.add(x, self.feed(graph, weights, x))

    def attend(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        normed = self.norm.emit(graph, weights, "input_layernorm", x)
        attended = self.mixer.emit(graph, weights, normed, cache)
        return self.norm.emit(graph, weights, "post_attention_layernorm", attended)

    def feed(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        fed = self.unnormed_feed(graph, weights, x)
        return self.norm.emit(graph, weights, "post_feedforward_layernorm", fed)

    def unnormed_feed(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        normed = self.norm.emit(graph, weights, "pre_feedforward_layernorm", x)
        return self.feed_forward.emit(graph, weights, normed)


@dataclass(frozen=True, kw_only=True)
class Gemma3Decoder(DecoderConfig):
    def emit(
        self, graph: "Graph", weights: Weights, x: "Value", features: "list[Value]"
    ) -> "Value":
        import torch

        # The C kernels compute in float32 whatever the weights' dtype, so they are safe.
        if graph.kernels.compute == torch.float16:
            raise ConfigError(
                f"{weights.source}: Gemma 3's activations overflow in float16. Set --dtype to "
                "bfloat16 or float32."
            )
        return super().emit(graph, weights, x, features)


def read_decoder(config: Settings, sees_images: bool) -> DecoderConfig:
    text = TextConfig(config, _DEFAULTS)
    keys, norm = text.keys, RmsNorm(text.norm.eps, offset=1.0)
    for feature in ("attn_logit_softcapping", "final_logit_softcapping"):
        keys.allow_only(feature)
    keys.allow_only("per_layer_config", {})
    keys.allow_only("use_bidirectional_attention", False)

    def attention(kind: str) -> Attention:
        return text.attention(
            rope=read_rope(keys, keys["head_dim"], parameters=_rope_parameters(keys, kind)),
            scale=keys["query_pre_attn_scalar"] ** -0.5,
            window=window_of(text, kind),
            bidirectional=sees_images,
            qk_norm=norm,
        )

    kinds = layer_types(text, keys["sliding_window_pattern"])
    layers = [GemmaLayer(attention(kind), gelu_mlp(keys), norm) for kind in kinds]
    return Gemma3Decoder(**vars(text.decoder(layers, embedding_scale=keys["hidden_size"] ** 0.5)))


def layer_types(text: TextConfig, period: int) -> list[str]:
    """Unless the config lists them, the last layer of each `period` sees the whole context."""
    usual = [WINDOWED if (index + 1) % period else FULL for index in range(text.layer_count)]
    kinds, source = list(text.keys.get("layer_types", usual)), text.keys.source
    for kind in kinds:
        Settings({"layer_types": kind}, source).allow_only("layer_types", FULL, WINDOWED)
    if len(kinds) != text.layer_count:
        raise ModelError(
            f"{source} has {len(kinds)} layer_types, but num_hidden_layers is {text.layer_count}."
        )
    return kinds


def window_of(text: TextConfig, kind: str) -> int | None:
    if kind == FULL:
        return None
    if not isinstance(text.window, int) or text.window < 1:
        raise ModelError(
            f"{text.keys.source} has {WINDOWED} layers, but its sliding_window is {text.window}."
        )
    return text.window


def gelu_mlp(keys: Settings, factor: int = 1) -> Mlp:
    keys.allow_only("hidden_activation", "gelu_pytorch_tanh")
    return Mlp(keys["intermediate_size"] * factor, "gelu_tanh")


def _rope_parameters(keys: Settings, kind: str) -> Settings:
    """In the older spelling, `rope_theta` and `rope_scaling` are for the full layers alone."""
    by_kind = keys.section("rope_parameters").with_defaults(**{FULL: {}, WINDOWED: {}})
    for unknown in by_kind.keys() - {FULL, WINDOWED}:
        by_kind.allow_only(unknown)
    given = by_kind.section(kind)
    if kind == FULL and "rope_scaling" in keys:
        given = Settings(given | keys.section("rope_scaling"), keys.source)
    theta = keys["rope_theta" if kind == FULL else "rope_local_base_freq"]
    return given.with_defaults(rope_theta=theta)
