"""Where Qwen2.5-VL's settings and layout differ from Qwen2-VL's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from epd.models.family import ItemPlan, VisionTower
from epd.models.qwen2_vl.family import Qwen2Vl
from epd.models.recipe import Clip
from epd.protocol.media import MediaOptions

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights


class Qwen25Vl(Qwen2Vl):
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        "depth": 32,
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
        "tokens_per_second": 4,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }

    def plan_video(self, clip: Clip, frames: Sequence[int], options: MediaOptions) -> ItemPlan:
        seconds_a_part = self.frames_a_part / (len(frames) / len(clip.times) * clip.fps)
        step = np.float32(seconds_a_part) * np.float32(self.vision["tokens_per_second"])
        return replace(super().plan_video(clip, frames, options), time_step=float(step))

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.qwen2_5_vl.vision import WindowTower

        return WindowTower(self.vision, self.decoder.width, self.normalisation, weights, kernels)
