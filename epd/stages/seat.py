"""Where one rank of a worker runs."""

from dataclasses import dataclass, field

import torch

from epd.config import Role
from epd.models.ranks import Ranks
from epd.stages.gpu import Gpu


@dataclass(frozen=True, slots=True)
class Seat:
    id: str
    role: Role
    device: torch.device
    dtype: torch.dtype
    gpu: Gpu | None = None
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def on_cpu(self) -> bool:
        return self.gpu is None
