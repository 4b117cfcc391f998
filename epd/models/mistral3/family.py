"""Mistral 3's settings, picture sizes and token layout."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from epd.layers.stack import DecoderConfig
from epd.models.checkpoint import Checkpoint, Settings
from epd.models.family import Family, ItemPlan, VisionTower
from epd.models.mistral3.decoder import read_decoder
from epd.models.recipe import CLIP_STATISTICS, Normalisation, Part, Recipe, Resample, Size, Tile
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import Modality

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights

_IMAGE, _BREAK, _END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_LOW_DETAIL_PIXELS = 512 * 512
_VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
    "rope_theta": 1e4,
    "rope_parameters": {},
}


class Mistral3(Family):
    placeholders: ClassVar[tuple[str, ...]] = (_IMAGE,)
    slots: ClassVar[Mapping[str, Modality]] = {_IMAGE: "image"}
    options = ("max_pixels", "size")
    takes_shortest_edge = False
    renames: ClassVar[Mapping[str, str]] = {
        "language_model.": "model.language_model.",
        "language_model.model.": "model.language_model.",
        "language_model.lm_head.": "lm_head.",
        "vision_tower.": "model.vision_tower.",
        "multi_modal_projector.": "model.multi_modal_projector.",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config.with_defaults(spatial_merge_size=2, tie_word_embeddings=True)
        config.allow_only("projector_hidden_act", "gelu")
        config.allow_only("multimodal_projector_bias", False)
        config.allow_only("vision_feature_layer", -1)
        self.decoder = self._read_decoder(config)
        self._vision = _read_vision(config)
        self._merge: int = config["spatial_merge_size"]
        self._patch: int = self._vision["patch_size"]
        self._unit: int = self._patch * self._merge  # the side of a token, in pixels

        layout = checkpoint.settings("processor_config.json", optional=True)
        layout.allow_only("patch_size", self._patch)
        layout.allow_only("spatial_merge_size", self._merge)
        images = checkpoint.image_processor().with_defaults(
            resample=3, size={"longest_edge": 1024}, **CLIP_STATISTICS
        )
        images.allow_only("do_resize", True)
        images.allow_only("do_center_crop", False)
        self._step = self._read_step(layout, images)
        self._longest: int = images.section("size")["longest_edge"]
        self._resample = Resample(images["resample"])
        self._normalisation = Normalisation.of(images)

    def plan_image(self, size: Size, options: MediaOptions, low_detail: bool) -> ItemPlan:
        longest = (options.size and options.size.longest_edge) or self._longest
        most = min(options.max_pixels or math.inf, _LOW_DETAIL_PIXELS if low_detail else math.inf)
        fitted = self._fit(size, longest)
        if math.prod(fitted) > most:
            fitted = self._shrink(fitted, int(most))
        columns, rows = (side // self._unit for side in fitted)
        recipe = Recipe((Part((Tile((fitted,), fitted),)),), self._resample)
        return ItemPlan(recipe, (1, rows, columns), (rows * columns,), self._text(rows, columns))

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.mistral3.vision import PixtralTower

        return PixtralTower(
            self._vision, self._merge, self.decoder, self._normalisation, weights, kernels
        )

    def _read_decoder(self, config: Settings) -> DecoderConfig:
        return read_decoder(config)

    def _read_step(self, layout: Settings, images: Settings) -> int:
        """The number of pixels of which a picture's sides are made multiples."""
        for key, token in {"image": _IMAGE, "image_break": _BREAK, "image_end": _END}.items():
            layout.allow_only(f"{key}_token", token)
        return self._unit

    def _text(self, rows: int, columns: int) -> str:
        return _BREAK.join([_IMAGE * columns] * rows) + _END

    def _fit(self, size: Size, longest: int) -> Size:
        """The processor's size. A side that it would leave without a token gets one here."""
        ratio = max(max(size) / longest, 1)
        steps = (math.ceil(math.floor(side / ratio) / self._step) for side in size)
        return Size(*(max(count * self._step, self._unit) for count in steps))

    def _shrink(self, size: Size, pixels: int) -> Size:
        """Whole tokens within `pixels`, but at least one."""
        scale, tokens = math.sqrt(pixels / math.prod(size)), pixels // self._unit**2
        counts = (min(int(side * scale / self._unit), tokens) for side in size)
        return Size(*(max(count, 1) * self._unit for count in counts))


def _read_vision(config: Settings) -> Settings:
    vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
    vision.allow_only("model_type", "pixtral")
    vision.allow_only("hidden_act", "silu", "gelu")
    vision.allow_only("num_channels", 3)
    vision.allow_only("head_dim", vision["hidden_size"] // vision["num_attention_heads"])
    vision.allow_only("rope_scaling")
    vision.section("rope_parameters").allow_only("rope_type", "axial", "default")
    return vision
