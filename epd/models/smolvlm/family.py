"""SmolVLM's settings, tiles and token layout."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family, ItemPlan, VisionTower
from epd.models.recipe import Clip, Normalisation, Part, Recipe, Resample, Size, Tile, width_first
from epd.models.text_config import LLAMA_DEFAULTS, TextConfig
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import Grid, Modality

if TYPE_CHECKING:
    from epd.kernels.reference import Kernels
    from epd.layers.weights import Weights

_PLACEHOLDER = "<image>"
_MARKER = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # the processor's own limit, whatever the checkpoint asks for
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


class SmolVlm(Family):
    placeholders = (_PLACEHOLDER,)
    slots: ClassVar[Mapping[str, Modality]] = {_PLACEHOLDER: "image", "<video>": "video"}
    # The published templates print nothing for a part of the type "video".
    video_part: ClassVar[Mapping[str, str]] = {"type": "text", "text": "<video>"}
    options = ("max_pixels", "size", "do_resize", "do_image_splitting", "fps", "num_frames")
    takes_shortest_edge = False
    renames: ClassVar[Mapping[str, str]] = {"model.text_model.": "model.language_model."}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config.with_defaults(scale_factor=2)
        config.section("text_config").allow_only("model_type", "llama")
        text = TextConfig(config, LLAMA_DEFAULTS)
        self.decoder = text.dense_decoder(text.attention())
        self._vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
        self._vision.allow_only("hidden_act", "gelu_pytorch_tanh")
        self._shuffle: int = config["scale_factor"]

        processor = checkpoint.image_processor().with_defaults(
            resample=1, do_resize=True, do_image_splitting=True, size={"longest_edge": 1456}
        )
        self._processor = processor
        self._edge: int = processor.section("size")["longest_edge"]
        self._side: int = processor.section("max_image_size")["longest_edge"]
        if self._side != self._vision["image_size"]:
            raise ModelError(
                f"{processor.source} cuts tiles of {self._side} pixels, but the vision tower takes "
                f"{self._vision['image_size']}."
            )
        self._normalisation = Normalisation.of(processor)
        self._tile_tokens: int = (self._side // self._vision["patch_size"] // self._shuffle) ** 2

        video = checkpoint.video_processor()
        sampling = video.get("video_sampling") or {}
        self.default_fps = sampling.get("fps") or video.get("fps") or 1
        self._max_frames: int = sampling.get("max_frames") or video.get("num_frames") or 64
        size = video.get("size") or sampling.get("video_size") or {}  # transformers' order
        self._frame_edge: int = min(size.get("longest_edge", self._side), _LONGEST_EDGE)

    def plan_image(self, size: Size, options: MediaOptions, low_detail: bool) -> ItemPlan:
        """A grid of tiles, and after them the whole image as one more."""
        side, square = self._side, Size(self._side, self._side)
        settings = self._processor | options.given
        resizes: tuple[Size, ...] = ()
        if settings["do_resize"]:
            resizes = (_fit_longest_edge(size, self._longest_edge(size, options)),)
        rows = columns = 0
        if settings["do_image_splitting"] and not low_detail:
            canvas = _round_up_to_tiles(resizes[-1] if resizes else size, side)
            resizes = (*resizes, canvas)
            if canvas != square:
                rows, columns = canvas.height // side, canvas.width // side
        tiles = [
            Tile(resizes, square, column * side, row * side)
            for row in range(rows)
            for column in range(columns)
        ]
        tiles.append(Tile((*resizes, square), square))
        return self._plan(tiles, (1, rows, columns), self._layout(rows, columns))

    def sample_frames(self, clip: Clip, options: MediaOptions) -> Sequence[int]:
        """Evenly spaced. A long clip's first and last second are left out."""
        total, fps = len(clip.times), options.fps or self.default_fps
        most = options.num_frames or self._max_frames
        by_rate = options.fps or not options.num_frames
        count = min(most, max(round(fps * clip.duration), 1)) if by_rate else most
        first, last = 0, total - 1
        if clip.duration - 2 > most * fps and int(clip.fps) < int(total - clip.fps):
            first, last = int(clip.fps), min(int(total - clip.fps), last)
        return sorted(set(np.linspace(first, last, min(count, 2 * total), dtype=int).tolist()))

    def plan_video(self, clip: Clip, frames: Sequence[int], options: MediaOptions) -> ItemPlan:
        """Each frame is one tile, under its time in words that the model was trained on."""
        from num2words import num2words

        square = Size(self._side, self._side)
        resizes = width_first(clip.size, _fit_longest_edge(clip.size, self._frame_edge), square)
        lines = [
            "Frame from {:02}:{:02}:".format(*divmod(int(clip.times[frame]), 60))
            + self._layout(0, 0)
            for frame in frames
        ]
        heading = (
            f"You are provided the following series of {num2words(len(frames))} frames from a "
            f"{timedelta(seconds=int(clip.duration))} [H:MM:SS] video.\n"
        )
        tiles = [Tile(resizes, square, frame=frame) for frame in frames]
        return self._plan(
            tiles, (len(frames), 0, 0), "\n".join([heading, *lines]) + "\n\n", video=True
        )

    def load_tower(self, weights: "Weights", kernels: "Kernels") -> VisionTower:
        from epd.models.smolvlm.vision import SmolVlmTower

        return SmolVlmTower(
            self._vision, self._shuffle, self.decoder.width, self._normalisation, weights, kernels
        )

    def _longest_edge(self, size: Size, options: MediaOptions) -> int:
        """Shortened a tile at a time until the grid is within `max_pixels`, or is one tile."""
        side = self._side
        edge = min((options.size and options.size.longest_edge) or self._edge, _LONGEST_EDGE)
        while options.max_pixels and edge > side:
            canvas = _round_up_to_tiles(_fit_longest_edge(size, edge), side)
            if canvas.width * canvas.height <= options.max_pixels:
                break
            edge = (edge - 1) // side * side
        return edge

    def _plan(self, tiles: list[Tile], grid: Grid, text: str, video: bool = False) -> ItemPlan:
        resample = Resample(self._processor["resample"], coarse=video)
        recipe = Recipe(tuple(Part((tile,)) for tile in tiles), resample)
        return ItemPlan(recipe, grid, (self._tile_tokens,) * len(tiles), text)

    def _layout(self, rows: int, columns: int) -> str:
        tile = _PLACEHOLDER * self._tile_tokens
        lines = [
            "".join(f"{_MARKER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return f"{grid}{_MARKER}<global-img>{tile}{_MARKER}"


def _fit_longest_edge(size: Size, edge: int) -> Size:
    """Scale up or down. The shorter side is rounded down, and then up to an even number."""
    aspect = size.width / size.height
    short = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
    short = max(short + short % 2, 1)
    return Size(edge, short) if aspect >= 1 else Size(short, edge)


def _round_up_to_tiles(size: Size, side: int) -> Size:
    aspect = size.width / size.height
    long = math.ceil(max(size) / side) * side
    short = int(long / aspect) if aspect >= 1 else int(long * aspect)
    short = max(math.ceil(short / side), 1) * side
    return Size(long, short) if aspect >= 1 else Size(short, long)
