"""How images and clips are to be prepared: vLLM's and transformers' `mm_processor_kwargs`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Count = Annotated[int, Field(gt=0, lt=2**40)]
SoftTokens = Literal[70, 140, 280, 560, 1120]  # the budgets that Gemma 4 was trained with


class Edges(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    shortest_edge: _Count | None = None
    longest_edge: _Count | None = None


class MediaOptions(BaseModel):
    """None leaves the choice to the checkpoint. docs/media.md explains each option."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min_pixels: _Count | None = None
    max_pixels: _Count | None = None
    size: Edges | None = None
    do_resize: bool | None = None
    do_image_splitting: bool | None = None
    max_soft_tokens: SoftTokens | None = None
    fps: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    num_frames: _Count | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    def over(self, defaults: "MediaOptions") -> "MediaOptions":
        """`fps` and `num_frames` are one choice, so either replaces both."""
        sampling = {"fps": None, "num_frames": None} if self.fps or self.num_frames else {}
        return defaults.model_copy(update=sampling | self.given)
