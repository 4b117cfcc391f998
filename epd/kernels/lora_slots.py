"""The slots that hold a rank's LoRA adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from epd.kernels.ops import LoraWeights
from epd.protocol.lora import Adapter

NO_SLOT = -1  # the slot of a row of the base model


@dataclass(frozen=True, slots=True)
class LoraTarget:
    """The rows and columns of one module that a product has, and the outputs that they fill."""

    module: str
    module_shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    outputs: int  # more than `rows`, if the product is padded


class LoraSlots:
    """The tensors never move, so a C program and a CUDA graph may keep their addresses."""

    def __init__(self, count: int, max_rank: int, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.shapes: dict[str, tuple[int, int]] = {}  # of the modules that can be adapted
        self.digests: list[str | None] = [None] * count  # what each slot holds
        self.active = NO_SLOT  # for a tower, whose rows all have the same adapter
        self._max_rank = max_rank
        self._device = device
        self._products: list[tuple[Sequence[LoraTarget], LoraWeights]] = []
        self._by_last_use = dict.fromkeys(range(count))  # the oldest first

    def allocate(self, targets: Sequence[LoraTarget], inputs: int) -> LoraWeights:
        """Room in every slot for one product, whose outputs are its targets' side by side."""
        slots, starts = len(self.digests), (0, *accumulate(target.outputs for target in targets))
        a, b = (
            torch.zeros(shape, device=self._device, dtype=self.dtype)
            for shape in [
                (len(targets), slots, self._max_rank, inputs),
                (slots, self._max_rank, starts[-1]),
            ]
        )
        weights = LoraWeights(a, b, torch.zeros(len(targets), slots, dtype=torch.int64), starts)
        self._products.append((targets, weights))
        self.shapes |= {target.module: target.module_shape for target in targets}
        return weights

    def assign(self, adapters: Sequence[Adapter | None]) -> tuple[list[int], dict[int, Adapter]]:
        """Each adapter's slot, and what to `load` first in place of the least recently used."""
        wanted = {adapter.digest: adapter for adapter in adapters if adapter}
        slots = {held: n for n, held in enumerate(self.digests) if held in wanted}
        spare = [slot for slot in self._by_last_use if slot not in slots.values()]
        missing = [adapter for digest, adapter in wanted.items() if digest not in slots]
        loads = dict(zip(spare[: len(missing)], missing, strict=True))
        slots |= {adapter.digest: slot for slot, adapter in loads.items()}
        for slot in slots.values():
            self._by_last_use[slot] = self._by_last_use.pop(slot)
        return [slots[adapter.digest] if adapter else NO_SLOT for adapter in adapters], loads

    def load(self, loads: Mapping[int, Adapter]) -> None:
        """On a GPU the copies queue behind the steps that still read the slots."""
        for slot, adapter in loads.items():
            self.digests[slot] = None  # in case a copy fails
            for targets, weights in self._products:
                _fill(weights, slot, targets, adapter)
            self.digests[slot] = adapter.digest

    def activate(self, adapter: Adapter | None) -> None:
        [self.active], loads = self.assign([adapter])
        self.load(loads)


def _fill(weights: LoraWeights, slot: int, targets: Sequence[LoraTarget], adapter: Adapter) -> None:
    if weights.ranks[:, slot].any():
        weights.a[:, slot], weights.b[slot], weights.ranks[:, slot] = 0, 0, 0
    for part, target in enumerate(targets):
        if pair := adapter.pairs.get(target.module):
            a = torch.from_numpy(pair.a.take(target.columns.numpy(), axis=1))
            b = torch.from_numpy(pair.b.take(target.rows.numpy(), axis=0))
            start = weights.starts[part]
            weights.ranks[part, slot] = pair.rank
            weights.a[part, slot, : pair.rank, : a.shape[1]].copy_(a)
            weights.b[slot, : pair.rank, start : start + len(b)].copy_(b.T)
