"""Qwen2's decoder: Llama's, with a bias on queries, keys and values."""

from epd.models.checkpoint import Checkpoint
from epd.models.family import TextFamily
from epd.models.text_config import LLAMA_DEFAULTS, TextConfig

QWEN2_DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
}


class Qwen2(TextFamily):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        text = TextConfig(self.config, QWEN2_DEFAULTS)
        self.decoder = text.dense_decoder(text.attention(qkv_bias=True))
