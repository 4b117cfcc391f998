"""The shape of the shared decoder, read from a checkpoint's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from epd.errors import ConfigError, ModelError
from epd.models.checkpoint import Settings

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
_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_MROPE_KEYS = {"mrope_section", "mrope_interleaved"}


@dataclass(frozen=True, slots=True)
class Mrope:
    """How the rotary frequencies are dealt to time, row and column."""

    section: tuple[int, ...]  # how many each gets, unless the config says
    interleaved: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope_theta: float
    tied_embeddings: bool
    mrope_axes: tuple[int, ...] | None  # the axis of each frequency
    qkv_bias: bool = False
    qk_norm: bool = False
    deepstack: int = 0  # leading layers after which media rows get further features

    @property
    def embedding_width(self) -> int:
        """Deep-stack features travel beside the embeddings, in the same rows."""
        return self.width * (1 + self.deepstack)

    @staticmethod
    def of(
        config: Settings, defaults: Mapping[str, Any], mrope: Mrope | None = None
    ) -> "DecoderConfig":
        """`config` has the decoder's keys under `text_config`, or else among its own."""
        text = config.section("text_config") if config.get("text_config") else config
        window = text.get("sliding_window", defaults.get("sliding_window"))  # here null means none
        text = text.with_defaults(**defaults)
        text.require("hidden_act", "silu")
        for feature in ("attention_bias", "mlp_bias", "rope_interleaved", "qk_layer_norms"):
            text.require(feature, False)
        _check_full_attention(text, window)
        rope = _rope(text, mrope)
        heads = text["num_attention_heads"]
        head_dim = text.get("head_dim", text["hidden_size"] // heads)
        return DecoderConfig(
            vocab_size=text["vocab_size"],
            width=text["hidden_size"],
            mlp_width=text["intermediate_size"],
            layers=text["num_hidden_layers"],
            heads=heads,
            kv_heads=text.get("num_key_value_heads", heads),
            head_dim=head_dim,
            context=text["max_position_embeddings"],
            norm_eps=text["rms_norm_eps"],
            rope_theta=rope.get("rope_theta", text["rope_theta"]),
            tied_embeddings=any(each.get("tie_word_embeddings") for each in (config, text)),
            mrope_axes=_mrope_axes(rope, mrope, head_dim // 2) if mrope else None,
        )

    def check_ranks(self, size: int) -> None:
        """Every rank needs equally many heads, and whole KV heads or a share in just one."""
        sizes = [
            n
            for n in range(1, self.heads + 1)
            if self.heads % n == 0 and (self.kv_heads % n == 0 or n % self.kv_heads == 0)
        ]
        if size not in sizes:
            raise ConfigError(
                f"tensor_parallel_size {size} does not divide the model's {self.heads} heads and "
                f"{self.kv_heads} KV heads. These sizes do: {', '.join(map(str, sizes))}."
            )


def kv_heads_of(kv_heads: int, rank: int, size: int) -> range:
    """With more ranks than KV heads, neighbours each keep a copy of one."""
    first = rank * kv_heads // size
    return range(first, first + max(kv_heads // size, 1))


def _check_full_attention(text: Settings, window: int | None) -> None:
    for kind in set(text.get("layer_types", ())):
        Settings({"layer_types": kind}, text.source).require("layer_types", "full_attention")
    text.require("use_sliding_window", False)
    text.require("dual_chunk_attention_config")
    if "use_sliding_window" not in text and window and window < text["max_position_embeddings"]:
        raise ModelError(f"{text.source} has a sliding_window of {window}, which epd lacks.")


def _rope(text: Settings, mrope: Mrope | None) -> Settings:
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = (text.section(key) if key in text else Settings({}, text.source)).with_defaults()
    for name in ("rope_type", "type"):
        rope.require(name, "default", *(["mrope"] if mrope else []))
    for settings in (text, rope):
        settings.require("partial_rotary_factor", 1)
    for unknown in rope.keys() - _ROPE_KEYS - (_MROPE_KEYS if mrope else set()):
        rope.require(unknown)
    return rope


def _mrope_axes(rope: Settings, mrope: Mrope, frequencies: int) -> tuple[int, ...]:
    rope.require("mrope_interleaved", mrope.interleaved)
    section = rope.get("mrope_section", mrope.section)
    if len(section) != 3 or sum(section) != frequencies:
        raise ModelError(
            f"{rope.source}: mrope_section is {section}, but must be three counts that add up to "
            f"{frequencies}."
        )
    if mrope.interleaved:
        return tuple(i % 3 if i < 3 * section[i % 3] else 0 for i in range(frequencies))
    return tuple(axis for axis, count in enumerate(section) for _ in range(count))
