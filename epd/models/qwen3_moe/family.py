"""Qwen3's decoder, with experts in place of some or all of its MLPs."""

from epd.errors import ModelError
from epd.layers.attention import Attention
from epd.layers.experts import Experts
from epd.layers.stack import Layer
from epd.models.checkpoint import Checkpoint
from epd.models.family import TextFamily
from epd.models.qwen2.family import QWEN2_DEFAULTS
from epd.models.text_config import TextConfig

_DEFAULTS = QWEN2_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


class Qwen3Moe(TextFamily):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        text = TextConfig(self.config, _DEFAULTS)
        self.decoder = text.decoder(sparse_layers(text, text.attention(qk_norm=text.norm)))


def sparse_layers(text: TextConfig, attention: Attention) -> list[Layer]:
    """Every `decoder_sparse_step`th layer has experts, unless it is in `mlp_only_layers`."""
    text.require_full_attention()
    keys = text.keys.with_defaults(decoder_sparse_step=1, mlp_only_layers=())
    if (step := keys["decoder_sparse_step"]) < 1:
        raise ModelError(f"{keys.source}: decoder_sparse_step is {step}, but must be at least 1.")
    dense = Layer(attention, text.mlp(), text.norm)
    sparse = Layer(attention, read_experts(text), text.norm)
    return [
        dense if (index + 1) % step or index in keys["mlp_only_layers"] else sparse
        for index in range(text.layer_count)
    ]


def read_experts(text: TextConfig) -> Experts:
    keys = text.keys
    keys.allow_only("hidden_act", "silu")
    # transformers 5 saves `num_experts` as `num_local_experts`.
    count, top_k = keys.get("num_local_experts", keys["num_experts"]), keys["num_experts_per_tok"]
    if not 0 < top_k <= count:
        raise ModelError(
            f"{keys.source}: num_experts_per_tok is {top_k}, but must be from 1 to num_experts, "
            f"which is {count}."
        )
    return Experts(
        count=count,
        top_k=top_k,
        width=keys["moe_intermediate_size"],
        renormalise=keys["norm_topk_prob"],
    )
