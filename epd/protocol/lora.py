"""A LoRA adapter as it travels from the gateway to the workers, which need none of its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from epd.errors import WorkerError

DECODER_PREFIX = "model.language_model."  # every other module is the tower's or the projector's


@dataclass(frozen=True, slots=True)
class LoraPair:
    """Adds `B @ A` to one linear layer's weight. `B` includes the adapter's scale.

    The matrices are bytes, since Ray would keep an array in its object store while it is in use.
    """

    rank: int
    shape: tuple[int, int]  # the layer's outputs and inputs
    a_bytes: bytes = field(repr=False)
    b_bytes: bytes = field(repr=False)

    @property
    def a(self) -> NDArray[np.float32]:
        return np.frombuffer(self.a_bytes, np.float32).reshape(self.rank, self.shape[1])

    @property
    def b(self) -> NDArray[np.float32]:
        return np.frombuffer(self.b_bytes, np.float32).reshape(self.shape[0], self.rank)


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    digest: str  # of the content, so neither its name nor its folder matters
    touches_tower: bool
    largest: float  # the magnitude of its largest value
    pairs: Mapping[str, LoraPair] = field(repr=False)  # by module, under the names that epd uses

    def for_role(self, role: str) -> "Adapter":
        """With only the modules that a worker of this role has."""
        has = {False: "E" in role, True: role != "E"}
        own = {name: p for name, p in self.pairs.items() if has[name.startswith(DECODER_PREFIX)]}
        return replace(self, pairs=own)


def held(adapters: Mapping[str, Adapter], digest: str | None) -> Adapter | None:
    """The adapter that a command names, among those that a worker has been sent."""
    if digest and digest not in adapters:
        raise WorkerError(f"The worker has no LoRA adapter {digest}.")
    return adapters[digest] if digest else None


def digest_of(adapter: Adapter | None) -> str | None:
    return adapter.digest if adapter else None


def tower_digest_of(adapter: Adapter | None) -> str | None:
    """None if the embeddings are the base model's."""
    return adapter.digest if adapter and adapter.touches_tower else None
