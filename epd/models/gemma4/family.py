"""Gemma 4's settings, picture sizes and token layout."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from epd.errors import ModelError, RequestError
from epd.models.checkpoint import Checkpoint, Settings
from epd.models.family import Family, ItemPlan, TextFamily, VisionTower
from epd.models.gemma4.decoder import TEXT_DEFAULTS, UNIFIED_TEXT_DEFAULTS, read_decoder
from epd.models.recipe import Clip, Normalisation, Part, Recipe, Resample, Size, Tile, width_first
from epd.protocol.media import MediaOptions, SoftTokens
from epd.protocol.prompt import Modality

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights

_IMAGE, _VIDEO = "<|image|>", "<|video|>"
_FRAMED = "<|image>{}<image|>"
_PLACEHOLDER_IDS = {"image_token_id": 258880, "video_token_id": 258884, "audio_token_id": 258881}
_PATCH_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3}
_PROCESSOR_DEFAULTS = _PATCH_DEFAULTS | {
    "resample": 3,
    "do_normalize": False,
    "image_mean": (0.0,) * 3,
    "image_std": (1.0,) * 3,
}
_VISION_DEFAULTS = _PATCH_DEFAULTS | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "position_embedding_size": 10240,
    "rope_parameters": {},
}
_UNIFIED_VISION_DEFAULTS = _PATCH_DEFAULTS | {
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "output_proj_dims": 3840,
    "rms_norm_eps": 1e-6,
}


class Gemma4(Family):
    placeholders = (_IMAGE, _VIDEO)
    slots: ClassVar[Mapping[str, Modality]] = {_IMAGE: "image", _VIDEO: "video"}
    options = ("max_soft_tokens", "fps", "num_frames")
    text_defaults: ClassVar[Mapping[str, Any]] = TEXT_DEFAULTS
    resizes_images_as_frames: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config.with_defaults(**_PLACEHOLDER_IDS)
        self.decoder = read_decoder(
            config, self.text_defaults, [config[key] for key in _PLACEHOLDER_IDS]
        )
        self.vision = self._read_vision(config.section("vision_config"))
        self._unit: int = self.vision["patch_size"] * self.vision["pooling_kernel_size"]
        self._images = self._read_processor(checkpoint.image_processor(), max_soft_tokens=280)
        self._videos = self._read_processor(
            checkpoint.video_processor(), max_soft_tokens=70, num_frames=32, do_normalize=True
        )
        self._videos.allow_only("do_sample_frames", True)
        self._videos.allow_only("fps")
        self.normalisation = Normalisation.of(self._images)
        if Normalisation.of(self._videos) != self.normalisation:
            raise ModelError(
                f"{self._videos.source} has another image_mean or image_std than images."
            )

    def plan_image(self, size: Size, options: MediaOptions, low_detail: bool) -> ItemPlan:
        budget = options.max_soft_tokens or self._images["max_soft_tokens"]
        fitted = self._fit(size, min(get_args(SoftTokens)) if low_detail else budget)
        coarse = self.resizes_images_as_frames
        tile = Tile(width_first(size, fitted) if coarse else (fitted,), fitted)
        return self._plan([tile], Resample(self._images["resample"], coarse), _IMAGE, [""])

    def sample_frames(self, clip: Clip, options: MediaOptions) -> Sequence[int]:
        """Evenly spaced from the first on. A short clip gives all that it has."""
        total, count = len(clip.times), options.num_frames or self._videos["num_frames"]
        if options.fps:
            count = min(max(int(clip.duration * options.fps), 1), options.num_frames or total)
        count = min(count, total)
        return [index * total // count for index in range(count)]

    def plan_video(self, clip: Clip, frames: Sequence[int], options: MediaOptions) -> ItemPlan:
        """Each frame is a small image, after its time."""
        fitted = self._fit(clip.size, options.max_soft_tokens or self._videos["max_soft_tokens"])
        tiles = [Tile(width_first(clip.size, fitted), fitted, frame=frame) for frame in frames]
        times = ["{:02}:{:02} ".format(*divmod(int(clip.times[frame]), 60)) for frame in frames]
        return self._plan(tiles, Resample(self._videos["resample"], coarse=True), _VIDEO, times)

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.gemma4.vision import Gemma4Tower

        return Gemma4Tower(self.vision, self.decoder.width, self.normalisation, weights, kernels)

    def _read_vision(self, given: Settings) -> Settings:
        vision = given.with_defaults(**_VISION_DEFAULTS)
        vision.allow_only("hidden_activation", "gelu_pytorch_tanh")
        vision.allow_only("attention_bias", False)
        vision.allow_only("num_key_value_heads", vision["num_attention_heads"])
        rope = vision.section("rope_parameters").with_defaults(
            rope_theta=vision.get("rope_theta", 100.0)
        )
        rope.allow_only("rope_type", "axial", "default")
        return Settings(vision | {"rope_theta": rope["rope_theta"]}, vision.source)

    def _longest_side(self) -> int:
        """In tokens. The table of positions ends there."""
        return int(self.vision["position_embedding_size"] // self.vision["pooling_kernel_size"])

    def _read_processor(self, given: Settings, **defaults: Any) -> Settings:
        processor = given.with_defaults(**_PROCESSOR_DEFAULTS | defaults)
        for key in _PATCH_DEFAULTS:
            processor.allow_only(key, self.vision[key])
        processor.allow_only("max_soft_tokens", *get_args(SoftTokens))
        processor.allow_only("do_resize", True)
        return processor

    def _fit(self, size: Size, tokens: int) -> Size:
        """Scale up or down to at most `tokens` squares, keeping the aspect as well as they can."""
        unit = self._unit
        factor = math.sqrt(tokens * unit**2 / (size.width * size.height))
        columns, rows = (math.floor(factor * side / unit) for side in size)
        if not rows or not columns:  # a strip, which gets one row or one column
            length = min(max(size) // min(size), tokens)
            columns, rows = (1, length) if rows else (length, 1)
        if (longest := max(columns, rows)) > self._longest_side():
            raise RequestError(
                f"its longer side would have {longest} tokens, and the model has positions for "
                f"{self._longest_side()}. Lower max_soft_tokens."
            )
        return Size(columns * unit, rows * unit)

    def _plan(
        self, tiles: list[Tile], resample: Resample, placeholder: str, labels: list[str]
    ) -> ItemPlan:
        columns, rows = (side // self._unit for side in tiles[0].size)
        body = _FRAMED.format(placeholder * (rows * columns))
        return ItemPlan(
            Recipe(tuple(Part((tile,)) for tile in tiles), resample),
            grid=(len(tiles), rows, columns),
            part_tokens=(rows * columns,) * len(tiles),
            text=" ".join(label + body for label in labels),
        )


class Gemma4Unified(Gemma4):
    """It has no vision transformer: each square of pixels is projected straight to a token."""

    renames: ClassVar[Mapping[str, str]] = {
        "model.vision_embedder.": "model.embed_vision.",
        "model.embed_vision.multimodal_embedder.": "model.embed_vision.",
    }
    text_defaults: ClassVar[Mapping[str, Any]] = UNIFIED_TEXT_DEFAULTS
    resizes_images_as_frames = True  # transformers has no pillow processor for this model

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.gemma4.unified import PatchEmbedder

        return PatchEmbedder(self.vision, self.decoder.width, self.normalisation, weights, kernels)

    def _read_vision(self, given: Settings) -> Settings:
        vision = given.with_defaults(**_UNIFIED_VISION_DEFAULTS)
        vision.allow_only("output_proj_dims", vision["mm_embed_dim"])
        vision.allow_only("model_patch_size", vision["patch_size"] * vision["pooling_kernel_size"])
        return vision

    def _longest_side(self) -> int:
        return int(self.vision["mm_posemb_size"])


class Gemma4Text(TextFamily):
    text_defaults: ClassVar[Mapping[str, Any]] = TEXT_DEFAULTS

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = read_decoder(self.config, self.text_defaults)


class Gemma4UnifiedText(Gemma4Text):
    text_defaults: ClassVar[Mapping[str, Any]] = UNIFIED_TEXT_DEFAULTS
