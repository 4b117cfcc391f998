"""Pictures and clips made from a seed, for benchmarks."""

import io

import av
import numpy as np
from PIL import Image

_PATCH = 48  # pixels between the colours that a scene blends
_GRAIN = 12  # levels of noise, which make a file about as large as a photograph's
_FPS = 8
_PAN = 4  # pixels a frame
# Without these, x264's output depends on the core count, and with AVX-512 on stale memory.
_X264 = {"preset": "veryfast", "threads": "1", "x264-params": "cpu-independent=1"}


def jpeg(seed: int, width: int, height: int) -> bytes:
    Image.fromarray(_scene(seed, width, height)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def mp4(seed: int, width: int, height: int, seconds: int) -> bytes:
    """A pan across a scene, in H.264, which needs even sides: odd ones are rounded up."""
    width, height, frames = width + width % 2, height + height % 2, seconds * _FPS
    scene = _scene(seed, width + frames * _PAN, height)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("h264", _FPS, _X264)
        stream.width, stream.height = width, height
        for left in range(0, frames * _PAN, _PAN):
            pixels = np.ascontiguousarray(scene[:, left : left + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _scene(seed: int, width: int, height: int) -> np.ndarray:
    """[height, width, 3] of uint8. No two regions are alike, so no tile is another's cache hit."""
    random = np.random.default_rng(seed)
    colours = random.integers(0, 256, (height // _PATCH + 2, width // _PATCH + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC))
    grain = random.integers(0, _GRAIN, (height, width, 1), np.uint8)
    pixels: np.ndarray = np.minimum(smooth, 255 - _GRAIN) + grain
    return pixels
