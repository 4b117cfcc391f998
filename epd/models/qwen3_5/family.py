"""Qwen3.5 with MLPs. It plans images and video as Qwen3-VL does."""

from collections.abc import Mapping
from typing import Any, ClassVar

from epd.layers.stack import DecoderConfig
from epd.models.checkpoint import Checkpoint, Settings
from epd.models.family import TextFamily
from epd.models.qwen3_5.decoder import TEXT_DEFAULTS, hybrid_decoder
from epd.models.qwen3_vl.family import Qwen3Vl
from epd.models.text_config import TextConfig


class Qwen35(Qwen3Vl):
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3Vl.vision_defaults,
        "deepstack_visual_indexes": [],
    }

    @staticmethod
    def decoder_of(config: Settings, has_tower: bool) -> DecoderConfig:
        text = TextConfig(config, TEXT_DEFAULTS)
        return hybrid_decoder(text, text.mlp(), has_tower)

    def _read_decoder(self) -> DecoderConfig:
        self.vision.allow_only("deepstack_visual_indexes", [])
        return self.decoder_of(self.config, has_tower=True)


class Qwen35Text(TextFamily):
    """The decoder alone. Its weights may keep the names that they have beside a tower."""

    renames: ClassVar[Mapping[str, str]] = {
        **TextFamily.renames,
        "model.language_model.": "model.language_model.",
    }
    with_tower: ClassVar[type[Qwen35]] = Qwen35

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = self.with_tower.decoder_of(self.config, has_tower=False)
