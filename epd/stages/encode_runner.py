"""Run the vision tower on a batch of parts, and write the embeddings into the encoder cache."""

import torch

from epd.errors import WorkerError
from epd.kernels.device import finish, guarded
from epd.kernels.lora_slots import LoraSlots
from epd.models.family import PartPixels, VisionTower
from epd.stages.encode_queue import QueuedPart
from epd.stages.encoder_cache import EncoderCache, Entry


def encode_batch(
    tower: VisionTower, cache: EncoderCache, lora: LoraSlots | None, batch: dict[Entry, QueuedPart]
) -> None:
    """It needs no lock. The caller holds the entries, and marks them ready afterwards."""
    device = cache.table.device
    with guarded(device):
        if lora:
            lora.activate(next(iter(batch.values())).lora)
        inputs = [PartPixels(torch.from_numpy(p.pixels).to(device), p.keep) for p in batch.values()]
        for entry, output in zip(batch, tower(inputs), strict=True):
            if len(output) != entry.tokens:
                raise WorkerError(f"A part gave {len(output)} tokens; {entry.tokens} were planned.")
            cache.write(entry, output)
        finish(device)  # a peer's read does not wait for this stream
