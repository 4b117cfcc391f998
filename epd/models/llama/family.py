"""Llama's decoder."""

from epd.models.checkpoint import Checkpoint
from epd.models.family import TextFamily
from epd.models.text_config import LLAMA_DEFAULTS, TextConfig


class Llama(TextFamily):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        text = TextConfig(self.config, LLAMA_DEFAULTS)
        self.decoder = text.dense_decoder(text.attention())
