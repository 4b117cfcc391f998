"""Mistral's decoder, and Ministral 3's, which scales each query by its position."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.errors import ModelError
from epd.layers.attention import Attention
from epd.layers.stack import DecoderConfig, Layer
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.rope_config import read_rope, rope_parameters
from epd.models.text_config import LLAMA_DEFAULTS, TextConfig

if TYPE_CHECKING:
    import torch

    from epd.kernels.ops import Value
    from epd.layers.graph import Graph, ModelInput

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_MISTRAL = LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_DEFAULTS = {
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "ministral3": _MISTRAL
    | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
}


@dataclass(frozen=True, kw_only=True)
class ScaledAttention(Attention):
    """Queries grow with every `period` tokens, which keeps the softmax sharp in a long context."""

    beta: float
    period: int

    def project(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        """transformers scales after RoPE. A rotation is linear, so scaling first is the same."""
        qkv = super().project(graph, weights, x)
        queries = self.heads // graph.ranks.size * self.head_dim
        factors = _Factors(self.beta, self.period, queries, qkv.width, graph.kernels.compute)
        return graph.multiply(qkv, *graph.inputs(factors, qkv.width))


@dataclass(frozen=True, slots=True)
class _Factors:
    """[row, width]: the row's scale in the columns of queries, and 1 in the others.

    This is a dataclass so that the layers' functions are equal, and share one tensor.
    """

    beta: float
    period: int
    queries: int
    width: int
    dtype: "torch.dtype"

    def __call__(self, step: "ModelInput") -> list["torch.Tensor"]:
        factors = step.positions.new_ones(len(step.positions), self.width, dtype=self.dtype)
        factors[:, : self.queries] = 1 + self.beta * (step.positions // self.period).log1p()
        return [factors]


def read_decoder(config: Settings) -> DecoderConfig:
    keys = config.section("text_config").with_defaults(model_type="mistral")
    keys.allow_only("model_type", *_DEFAULTS)
    keys.allow_only("layer_types")
    text = TextConfig(config, _DEFAULTS[keys["model_type"]])
    if keys["model_type"] == "mistral":
        attention = text.attention(window=text.window)
    else:
        attention = _scaled_attention(text)
    return text.decoder([Layer(attention, text.mlp(), text.norm)] * text.layer_count)


def _scaled_attention(text: TextConfig) -> ScaledAttention:
    given = rope_parameters(text.keys)
    beta, period = given[_BETA], given[_ORIGINAL]
    if not (isinstance(beta, int | float) and isinstance(period, int) and period > 0):
        raise ModelError(f"{given.source}: {_BETA} must be a number, and {_ORIGINAL} above 0.")
    del given[_BETA]
    given.pop("max_position_embeddings", None)  # a copy of the decoder's, which nothing reads
    rope = read_rope(text.keys, text.keys["head_dim"], parameters=given)
    plain = text.attention(rope=rope, window=text.window)
    return ScaledAttention(**vars(plain), beta=beta, period=period)
