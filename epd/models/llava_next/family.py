"""LLaVA-NeXT's settings, grids and token layout."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family, ItemPlan, VisionTower
from epd.models.recipe import (
    CLIP_STATISTICS,
    Normalisation,
    Part,
    Recipe,
    Resample,
    Size,
    Tile,
)
from epd.models.text_config import LLAMA_DEFAULTS, TextConfig
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import Box, Modality

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights

_PLACEHOLDER = "<image>"
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_TEXT_DEFAULTS = {
    "llama": LLAMA_DEFAULTS,
    "mistral": LLAMA_DEFAULTS
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}
_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-5,
}


class LlavaNext(Family):
    placeholders = (_PLACEHOLDER,)
    slots: ClassVar[Mapping[str, Modality]] = {_PLACEHOLDER: "image"}
    options = ("max_pixels",)
    renames: ClassVar[Mapping[str, str]] = {
        "language_model.model.": "model.language_model.",
        "language_model.lm_head.": "lm_head.",
        "vision_tower.": "model.vision_tower.",
        "vision_tower.vision_model.": "model.vision_tower.",
        "model.vision_tower.vision_model.": "model.vision_tower.",
        "multi_modal_projector.": "model.multi_modal_projector.",
        "image_newline": "model.image_newline",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config.with_defaults(vision_feature_layer=-2, image_grid_pinpoints=_PINPOINTS)
        config.allow_only("projector_hidden_act", "gelu")
        config.allow_only("vision_feature_select_strategy", "default")
        config.allow_only("multimodal_projector_bias", True)
        keys = config.section("text_config").with_defaults(model_type="llama")
        keys.allow_only("model_type", *_TEXT_DEFAULTS)
        text = TextConfig(config, _TEXT_DEFAULTS[keys["model_type"]])
        self.decoder = text.dense_decoder(text.attention())

        self._vision = vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
        vision.allow_only("model_type", "clip_vision_model")
        vision.allow_only("hidden_act", "quick_gelu")
        depth = vision["num_hidden_layers"]
        config.allow_only("vision_feature_layer", *range(-depth - 1, depth + 1))
        self._layers: int = config["vision_feature_layer"] % (depth + 1)
        self._side: int = vision["image_size"]
        self._patches: int = self._side // vision["patch_size"]  # along a tile's side
        self._canvases = [Size(width, height) for height, width in config["image_grid_pinpoints"]]
        if any(side % self._side for canvas in self._canvases for side in canvas):
            raise ModelError(f"{config.source}: image_grid_pinpoints must be whole tiles.")

        processor = checkpoint.image_processor().with_defaults(resample=3, **CLIP_STATISTICS)
        square = {"height": self._side, "width": self._side}
        processor.allow_only("size", square, {"shortest_edge": self._side})
        processor.allow_only("crop_size", square)
        processor.allow_only("image_grid_pinpoints", config["image_grid_pinpoints"])
        self._resample = Resample(processor["resample"])
        self._normalisation = Normalisation.of(processor)

    def plan_image(self, size: Size, options: MediaOptions, low_detail: bool) -> ItemPlan:
        """The whole image as one tile, and then the grid's rows of patches.

        Those run across tiles, so a part is a whole row of tiles.
        """
        square = Size(self._side, self._side)
        parts = [Part((Tile((square,), square),))]
        grid = 1, 0, 0
        most = 0 if low_detail else options.max_pixels or math.inf
        if canvases := [canvas for canvas in self._canvases if math.prod(canvas) <= most]:
            canvas = _best_canvas(size, canvases)
            parts += self._rows(size, canvas)
            grid = 1, canvas.height // self._side, canvas.width // self._side
        tokens = tuple(map(self._tokens, parts))
        recipe = Recipe(tuple(parts), self._resample)
        return ItemPlan(recipe, grid, tokens, _PLACEHOLDER * sum(tokens))

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.llava_next.vision import LlavaNextTower

        return LlavaNextTower(
            self._vision, self._layers, self.decoder.width, self._normalisation, weights, kernels
        )

    def _rows(self, size: Size, canvas: Size) -> list[Part]:
        """The image lies in the middle of the canvas. A row that is all padding is left out."""
        side, patches = self._side, self._patches
        fitted = _fit_inside(size, canvas)
        left, top = (canvas.width - fitted.width) // 2, (canvas.height - fitted.height) // 2
        picture = _unpadded(size, Size(*(length // side * patches for length in canvas)))
        parts = []
        for row in range(canvas.height // side):
            first, last = max(picture.top - row * patches, 0), picture.bottom - row * patches
            tiles = tuple(
                Tile((fitted,), Size(side, side), x - left, row * side - top)
                for x in range(0, canvas.width, side)
            )
            if first < min(last, patches):
                parts.append(Part(tiles, picture._replace(top=first, bottom=min(last, patches))))
        return parts

    def _tokens(self, part: Part) -> int:
        """Each row that is kept ends in a newline."""
        if (keep := part.keep) is None:
            return self._patches**2
        return (keep.bottom - keep.top) * (keep.right - keep.left + 1)


def _best_canvas(size: Size, canvases: Sequence[Size]) -> Size:
    """The one that keeps the most of the image's pixels, and of those the smallest."""

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas.width / size.width, canvas.height / size.height)
        kept = int(size.width * scale) * int(size.height * scale)
        return min(kept, math.prod(size)), -math.prod(canvas)

    return max(canvases, key=merit)


def _fit_inside(size: Size, canvas: Size) -> Size:
    across, down = canvas.width / size.width, canvas.height / size.height
    if across < down:
        return Size(canvas.width, min(math.ceil(size.height * across), canvas.height))
    return Size(min(math.ceil(size.width * down), canvas.width), canvas.height)


def _unpadded(size: Size, grid: Size) -> Box:
    """The patches of `grid` that the image covers. The rounding is the trained model's."""
    if size.width / size.height > grid.width / grid.height:
        margin = (grid.height - int(round(size.height * (grid.width / size.width), 7))) // 2
        return Box(0, margin, grid.width, grid.height - margin)
    margin = (grid.width - int(round(size.width * (grid.height / size.height), 7))) // 2
    return Box(margin, 0, grid.width - margin, grid.height)
