"""Index a video from its packets, and decode just the frames that are wanted."""

import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from epd.errors import RequestError
from epd.media.content import Content
from epd.media.deadline import Deadline
from epd.media.image import Picture, check_pixels, upright, upright_size
from epd.models.recipe import Clip

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg", "prores")
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MATROSKA = b"\x1a\x45\xdf\xa3"
# The signs of a display matrix's a, b, c and d, and the EXIF orientation that does the same.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass(frozen=True, slots=True)
class VideoIndex:
    clip: Clip
    stamps: NDArray[np.int64]  # of each frame, in the stream's time base and in order of display
    keyframes: list[int]  # the keyframes' timestamps
    orientation: int

    def keyframe_before(self, stamp: int, back: int = 0) -> int:
        return self.keyframes[max(bisect_right(self.keyframes, stamp) - 1 - back, 0)]


class Videos:
    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels

    def probe(self, content: Content, deadline: Deadline) -> VideoIndex:
        """The frames that exist, whatever the header says of their number or rate."""
        with self._open(content) as (container, stream):
            stamps, keyframes, first = [], [], None
            for packet in _packets(container, stream, deadline):
                if packet.is_keyframe:
                    keyframes.append(packet.pts or 0)
                    first = first or packet
                if keyframes and (packet.pts or 0) >= keyframes[0] and not packet.is_discard:
                    stamps.append(packet.pts)
            if not stamps or first is None:
                raise RequestError("the video has no frames.")
            ordered = np.unique(np.array(stamps, np.int64))
            orientation = _orientation(stream, first)
            size = upright_size((stream.width, stream.height), orientation)
            clip = Clip(size, *_timing(ordered, stream))
            return VideoIndex(clip, ordered, sorted(keyframes), orientation)

    def frames(
        self, content: Content, index: VideoIndex, wanted: Sequence[int], deadline: Deadline
    ) -> Iterator[tuple[int, Picture]]:
        """The `wanted` frames that decode, in order. Unwanted frames are never converted to RGB."""
        numbers = {int(index.stamps[number]): number for number in wanted}
        converter = VideoReformatter()
        with self._open(content) as (container, stream):
            stream.thread_type = "AUTO"
            decode = partial(_decode_run, container, stream, deadline)
            for run in _runs(sorted(numbers), index):
                for stamp, frame in _frames_of_run(deque(run), index, decode):
                    yield numbers[stamp], upright(_picture(frame, converter), index.orientation)

    @contextmanager
    def _open(self, content: Content) -> Iterator[tuple[InputContainer, VideoStream]]:
        # The format is named, because some of FFmpeg's others are playlists, which open URLs.
        head = content.read(0, 8)
        if head[4:] not in _MP4_BOXES and head[:4] != _MATROSKA:
            raise RequestError("the data is not a video in a known format (MP4, MOV, WebM, MKV).")
        name = "matroska" if head[:4] == _MATROSKA else "mov"
        limit = {"max_pixels": str(min(2 * self._max_pixels, 2**31 - 1))}  # with room for padding
        try:
            with av.open(content.open(), "r", name, limit, metadata_errors="ignore") as file:
                yield file, self._stream(file, limit)
        except (av.FFmpegError, OSError) as error:
            raise RequestError(f"the video cannot be read ({error.strerror}).") from error

    def _stream(self, container: InputContainer, options: dict[str, str]) -> VideoStream:
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream):
            raise RequestError("the file has no video stream, or is cut short before its index.")
        codec = stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"
        if codec not in _CODECS:
            raise RequestError(f"the video's codec is {codec}, not one of {', '.join(_CODECS)}.")
        check_pixels((stream.width, stream.height), self._max_pixels)
        stream.codec_context.options = dict(options)
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        return stream


def _packets(
    container: InputContainer, stream: VideoStream, deadline: Deadline
) -> Iterator["av.Packet[VideoStream]"]:
    """A truncated file ends at its last readable packet, without an error."""
    with suppress(av.InvalidDataError, av.EOFError):
        for packet in container.demux(stream):
            deadline.check()
            if packet.size and packet.pts is not None:
                yield packet


def _timing(stamps: NDArray[np.int64], stream: VideoStream) -> tuple[Sequence[float], float]:
    """Each frame's time, and the mean rate. Matroska's rounding to milliseconds is undone."""
    tick = float(stream.time_base or Fraction(1, 1000))
    times = (stamps - stamps[0]) * tick
    for rate in (stream.average_rate, stream.guessed_rate):
        if rate and rate > 0:
            steady = np.arange(len(times)) / float(rate)
            if np.abs(times - steady).max() <= min(1.5 * tick, 0.25 / rate):
                return steady.tolist(), float(rate)
    return times.tolist(), (len(times) - 1) / float(times[-1]) if len(times) > 1 else 1.0


def _orientation(stream: VideoStream, first: "av.Packet[VideoStream]") -> int:
    """PyAV shows the container's display matrix only on a frame, so the first one is decoded."""
    with suppress(av.FFmpegError):
        for frame in [*stream.decode(first), *stream.decode(None)]:
            if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
                a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
                largest = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
                signs = (round(n / largest[i // 2]) for i, n in enumerate((a, b, c, d)))
                return _ORIENTATIONS.get(tuple(signs), 1)
    return 1


def _runs(wanted: list[int], index: VideoIndex) -> list[list[int]]:
    """Groups of stamps that are decoded without a seek between them."""
    runs: list[list[int]] = []
    reached = 0  # the stamp after the last one wanted
    for stamp in wanted:
        if not runs or index.keyframe_before(stamp) > reached:
            runs.append([])
        runs[-1].append(stamp)
        following = int(index.stamps.searchsorted(stamp, "right"))
        reached = int(index.stamps[min(following, len(index.stamps) - 1)])
    return runs


def _frames_of_run(
    pending: deque[int],
    index: VideoIndex,
    decode: Callable[[int, set[int]], Iterator[av.VideoFrame]],
) -> Iterator[tuple[int, av.VideoFrame]]:
    """A frame that fails to decode is retried from earlier keyframes, and then left out.

    With intra refresh, as cameras use, a keyframe is only where the picture begins to recover.
    """
    while pending:
        stamp = pending[0]
        for keyframe in dict.fromkeys(index.keyframe_before(stamp, back) for back in (0, 1, 8)):
            for frame in decode(keyframe, set(pending)):
                if frame.pts == pending[0]:
                    yield pending.popleft(), frame
                if not pending or (frame.pts or 0) > pending[0]:
                    break
            if not pending or pending[0] != stamp:
                break
        else:
            pending.popleft()


def _decode_run(
    container: InputContainer,
    stream: VideoStream,
    deadline: Deadline,
    keyframe: int,
    stamps: set[int],
) -> Iterator[av.VideoFrame]:
    codec, missing, started = stream.codec_context, set(stamps), False
    container.seek(keyframe, stream=stream)
    for packet in _packets(container, stream, deadline):
        # A seek may land a keyframe early.
        if not (started := started or (packet.is_keyframe and (packet.pts or 0) >= keyframe)):
            continue
        if codec.name == "h264":  # other codecs may still need a "non-reference" frame
            codec.skip_frame = "DEFAULT" if packet.pts in stamps else "NONREF"
        with suppress(av.FFmpegError):  # a bad frame is lost, and the position is kept
            yield from codec.decode(packet)
        missing.discard(packet.pts or 0)
        if not missing:
            break
    with suppress(av.FFmpegError):
        yield from codec.decode(None)


def _picture(frame: av.VideoFrame, converter: VideoReformatter) -> Picture:
    plane = converter.reformat(frame, format="rgb0").planes[0]
    size = plane.width, plane.height
    return Image.frombuffer("RGBX", size, memoryview(plane), "raw", "RGBX", plane.line_size, 1)  # type: ignore[arg-type]
