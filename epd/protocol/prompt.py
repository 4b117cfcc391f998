"""A prompt as the language model sees it: token ids, and where media lie among them."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from blake3 import blake3

BLOCK_SIZE = 16  # tokens per KV block; kernels/cpu/attention.c has the same number

Modality = Literal["image", "video"]
Grid = tuple[int, int, int]  # frames, rows, columns
PartKey = tuple[str, int]  # mm_hash, and the part's index in its item


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True, slots=True)
class Span:
    """A run of placeholder tokens in a prompt."""

    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, slots=True)
class MediaItem:
    """One image or clip of a prompt, as known before its pixels are decoded."""

    mm_hash: str
    grid: Grid
    part_tokens: tuple[int, ...]  # the rows of embeddings that each part gives
    spans: tuple[Span, ...]  # its placeholders, in order; markers may lie between spans
    time_step: float = 1.0  # with MRoPE, how far apart the grid's frames lie


def parts_of(items: Iterable[MediaItem]) -> dict[PartKey, int]:
    """The token count of each distinct part."""
    return {(i.mm_hash, index): n for i in items for index, n in enumerate(i.part_tokens)}


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: tuple[int, ...]
    items: tuple[MediaItem, ...] = ()
    cache_salt: str = ""  # prompts share KV only with those of the same salt
    lora: str | None = None  # the digest of the adapter that answers it

    @property
    def hashes(self) -> tuple[str, ...]:
        return tuple(item.mm_hash for item in self.items)

    def digest(self, position_delta: int) -> str:
        """Two prompts have the same digest only if they have the same KV."""
        digest = blake3(repr((self.hashes, position_delta)).encode())
        digest.update(f"lora {self.lora}".encode() if self.lora else b"")
        return digest.update(array("q", self.token_ids).tobytes()).hexdigest(16)
