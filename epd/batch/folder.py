"""A folder's images and clips, as entries."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from epd.batch.entries import Entry, FileRequest, Outcome, Question
from epd.errors import ConfigError

_IMAGES = ".avif .bmp .gif .heic .heif .hif .jfif .jpe .jpeg .jpg .png .tif .tiff .webp"
_CLIPS = ".m4v .mkv .mov .mp4 .webm"
_MODALITIES = dict.fromkeys(_IMAGES.split(), "image") | dict.fromkeys(_CLIPS.split(), "video")


class Folder:
    def __init__(self, root: Path, question: Question) -> None:
        self.left_out = 0  # files of other kinds and links to folders, so far
        self._root = root.absolute()
        self._question = question
        # Unset fields are left out, so that output files from before they existed still resume.
        self._terms = json.dumps([v for v in astuple(question) if v is not None]).encode()

    def entries(self) -> Iterator[Entry]:
        found = False
        for path, error in _walk(self._root):
            name, modality = path.relative_to(self._root).as_posix(), _modality(path)
            if error and path == self._root:
                raise ConfigError(f"{path} cannot be read: {error}.")
            if error:
                yield Entry(name, name, Outcome(error=f"The folder cannot be read: {error}."))
            elif modality:
                request = FileRequest(path, modality, self._question)
                yield Entry(name, name, request, self._terms, _size(path))
            else:
                self.left_out += 1
                continue
            found = True
        if not found:
            raise ConfigError(f"{self._root} has no file that ends in {_IMAGES} {_CLIPS}")

    def tally(self) -> Iterator[object]:
        """One item per entry, for counting. It is cheaper than `entries`."""
        return (path for path, error in _walk(self._root) if error or _modality(path))


def _walk(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each file, and each unreadable folder with its error. os.walk would hold all the names."""
    try:
        with os.scandir(folder) as children:
            for child in children:
                if child.name.startswith("."):
                    continue
                if child.is_dir(follow_symlinks=False):
                    yield from _walk(Path(child.path))
                else:
                    yield Path(child.path), None
    except OSError as error:
        yield folder, error.strerror


def _modality(path: Path) -> str | None:
    return _MODALITIES.get(path.suffix.lower())


def _size(path: Path) -> int:
    with suppress(OSError):  # the error is reported when the file is read
        return path.stat().st_size
    return 0
