"""Qwen3's decoder: Llama's, with a norm on each query and key head."""

from epd.models.checkpoint import Checkpoint
from epd.models.family import TextFamily
from epd.models.qwen2.family import QWEN2_DEFAULTS
from epd.models.text_config import TextConfig


class Qwen3(TextFamily):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        text = TextConfig(self.config, QWEN2_DEFAULTS | {"head_dim": 128})
        self.decoder = text.dense_decoder(text.attention(qk_norm=text.norm))
