"""Read a decoder from the keys that transformers' text configs have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from epd.errors import ModelError
from epd.layers.attention import Attention
from epd.layers.mlp import Mlp
from epd.layers.norm import RmsNorm
from epd.layers.stack import DecoderConfig, Layer
from epd.models.checkpoint import Settings
from epd.models.rope_config import Mrope, read_rope

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


class TextConfig:
    """The keys of a decoder, and the usual parts that they describe."""

    def __init__(self, config: Settings, defaults: Mapping[str, Any]) -> None:
        """`config` has the decoder's keys under `text_config`, or else among its own."""
        given = config.section("text_config") if config.get("text_config") else config
        self.keys = keys = given.with_defaults(**defaults)
        # For this key null means none, and not the default.
        self.window: int | None = given.get("sliding_window", defaults.get("sliding_window"))
        self.layer_count: int = keys["num_hidden_layers"]
        self.norm = RmsNorm(keys["rms_norm_eps"])
        self._tied = any(each.get("tie_word_embeddings") for each in (config, keys))
        for feature in ("attention_bias", "mlp_bias", "rope_interleaved", "qk_layer_norms"):
            keys.allow_only(feature, False)
        keys.allow_only("dual_chunk_attention_config")
        for settings in (config, keys):
            settings.allow_only("is_causal", True)

    def attention(self, mrope: Mrope | None = None, **options: Any) -> Attention:
        """`options` are fields of `Attention`, which add to the config's or replace them."""
        keys = self.keys
        heads = keys["num_attention_heads"]
        fields = {
            "heads": heads,
            "kv_heads": keys.get("num_key_value_heads", heads),
            "head_dim": keys.get("head_dim", keys["hidden_size"] // heads),
        } | options
        if "rope" not in fields:
            fields["rope"] = read_rope(keys, fields["head_dim"], mrope)
        return Attention(**fields)

    def mlp(self) -> Mlp:
        self.keys.allow_only("hidden_act", "silu")
        return Mlp(self.keys["intermediate_size"])

    def decoder(self, layers: Sequence[Layer], **options: Any) -> DecoderConfig:
        """`options` are fields of `DecoderConfig`, which add to the config's or replace them."""
        keys = self.keys
        ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, Attention)]
        fields = {
            "vocab_size": keys["vocab_size"],
            "width": keys["hidden_size"],
            "context": max([keys["max_position_embeddings"], *(r.scaled_context for r in ropes)]),
            "norm": layers[-1].norm,
            "tied_embeddings": self._tied,
        }
        return DecoderConfig(layers=tuple(layers), **fields | options)

    def dense_decoder(self, attention: Attention, **options: Any) -> DecoderConfig:
        """Llama's shape: every layer is `attention` over the whole context, and an MLP."""
        self.require_full_attention()
        layer = Layer(attention, self.mlp(), self.norm)
        return self.decoder([layer] * self.layer_count, **options)

    def require_full_attention(self) -> None:
        keys = self.keys
        for kind in set(keys.get("layer_types", ())):
            Settings({"layer_types": kind}, keys.source).allow_only("layer_types", "full_attention")
        keys.allow_only("use_sliding_window", False)
        keys.allow_only("per_layer_config", {})
        is_in_use = self.window and self.window < keys["max_position_embeddings"]
        if is_in_use and "use_sliding_window" not in keys:
            raise ModelError(
                f"{keys.source} has a sliding_window of {self.window}, which epd does not support "
                "for this architecture."
            )
