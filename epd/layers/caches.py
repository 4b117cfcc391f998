"""What a mixer keeps between steps. The engine derives all of its cache management from these."""

import math
from dataclasses import dataclass

from epd.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class PagedKv:
    """Keys and values in blocks of BLOCK_SIZE tokens: of every token, or only of a window."""

    heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One block a sequence, whatever its length, which every token overwrites."""

    heads: int
    size: int  # float32 values a head


@dataclass(frozen=True, slots=True)
class SharedKv:
    """The mixer stores nothing, and reads the KV of an earlier layer."""

    layer: int


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The layers that declare the same cache. They share one pool, and a block spans them all."""

    name: str  # also of its region in a `KvHandle`
    spec: PagedKv | RecurrentState
    layers: tuple[int, ...]

    @property
    def is_float32(self) -> bool:
        """Whether it ignores the model's dtype. Rounding errors in a state would add up."""
        return isinstance(self.spec, RecurrentState)

    def block_shape(self, ranks: int) -> tuple[int, ...]:
        """One rank's part of a block. Heads come first, so a rank pulls its heads in one read."""
        spec = self.spec
        each = (2, BLOCK_SIZE, spec.head_dim) if isinstance(spec, PagedKv) else (spec.size,)
        return len(heads_of(spec.heads, 0, ranks)), len(self.layers), *each

    def block_bytes(self, ranks: int, itemsize: int) -> int:
        return math.prod(self.block_shape(ranks)) * (4 if self.is_float32 else itemsize)


def heads_of(heads: int, rank: int, ranks: int) -> range:
    """A rank's heads of a cache. With more ranks than heads, neighbours hold copies."""
    first = rank * heads // ranks
    return range(first, first + max(heads // ranks, 1))


def group_caches(declared: list[PagedKv | RecurrentState | SharedKv]) -> tuple[CacheGroup, ...]:
    """`declared` has each layer's cache."""
    groups: list[CacheGroup] = []
    for spec in dict.fromkeys(declared):
        if isinstance(spec, SharedKv):
            continue
        kind = "state" if isinstance(spec, RecurrentState) else "window" if spec.window else "kv"
        earlier = sum(group.name.startswith(kind) for group in groups)
        layers = tuple(index for index, own in enumerate(declared) if own == spec)
        groups.append(CacheGroup(f"{kind}{earlier or ''}", spec, layers))
    return tuple(groups)
