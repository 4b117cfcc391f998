"""Gemma 3's settings and token layout."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family, ItemPlan, TextFamily, VisionTower
from epd.models.gemma3.decoder import read_decoder
from epd.models.llava_next.family import LlavaNext
from epd.models.recipe import Normalisation, Part, Recipe, Resample, Size, Tile
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import Modality

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights

_START, _PLACEHOLDER, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
_PROCESSOR_DEFAULTS = {
    "size": {"height": 224, "width": 224},
    "resample": 2,
    "image_mean": (0.5,) * 3,
    "image_std": (0.5,) * 3,
}


class Gemma3(Family):
    placeholders = (_PLACEHOLDER,)
    slots: ClassVar[Mapping[str, Modality]] = {_START: "image"}
    renames = LlavaNext.renames  # the older names of its weights are LLaVA's

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config.with_defaults(mm_tokens_per_image=256, image_token_index=262144)
        config.section("text_config").allow_only("model_type", "gemma3_text")
        self.decoder = read_decoder(config, sees_images=True)
        if config["image_token_index"] >= self.decoder.vocab_size:
            raise ModelError(f"{config.source}: image_token_index is not below vocab_size.")
        self._vision = vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
        vision.allow_only("model_type", "siglip_vision_model")
        vision.allow_only("hidden_act", "gelu_pytorch_tanh")
        vision.allow_only("num_channels", 3)

        tokens, patches = (
            config["mm_tokens_per_image"],
            vision["image_size"] // vision["patch_size"],
        )
        self._side = math.isqrt(tokens)  # of an image's square of tokens
        if not tokens or self._side**2 != tokens or patches % self._side:
            raise ModelError(
                f"{config.source}: {patches} by {patches} patches cannot be pooled to an "
                f"mm_tokens_per_image of {tokens}."
            )
        checkpoint.settings("processor_config.json", optional=True).allow_only(
            "image_seq_length", tokens
        )
        processor = checkpoint.image_processor().with_defaults(**_PROCESSOR_DEFAULTS)
        processor.allow_only("size", dict.fromkeys(("height", "width"), vision["image_size"]))
        processor.allow_only("do_resize", True)
        processor.allow_only("do_pan_and_scan", False)
        self._resample = Resample(processor["resample"])
        self._normalisation = Normalisation.of(processor)

    def plan_image(self, size: Size, options: MediaOptions, low_detail: bool) -> ItemPlan:
        """Every picture is squeezed into one square."""
        square, tokens = Size(*[self._vision["image_size"]] * 2), self._side**2
        return ItemPlan(
            Recipe((Part((Tile((square,), square),)),), self._resample),
            grid=(1, self._side, self._side),
            part_tokens=(tokens,),
            text=f"\n\n{_START}{_PLACEHOLDER * tokens}{_END}\n\n",
        )

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.gemma3.vision import Gemma3Tower

        return Gemma3Tower(
            self._vision, self._side, self.decoder.width, self._normalisation, weights, kernels
        )


class Gemma3Text(TextFamily):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = read_decoder(self.config, sees_images=False)
