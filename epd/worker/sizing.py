"""Size a rank's pools by what it has loaded, and say what to change if they do not fit."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from epd.config import Config
from epd.engine.sequence import blocks_for
from epd.errors import ConfigError
from epd.models.decoder_config import kv_heads_of
from epd.models.family import Family
from epd.protocol.prompt import BLOCK_SIZE
from epd.stages.encoder_cache import EncoderCache
from epd.worker.budget import Memory, room_for_kv, usable_memory
from epd.worker.rank_context import RankContext

_CACHE_BYTES = 256 << 20
_CACHED_TOKENS = 32_768
SHARE_TOO_SMALL = (
    "A worker's share of its GPU does not hold its weights and its largest step. Raise its "
    "num_gpus or tensor_parallel_size, or lower max_num_batched_tokens, max_num_seqs or max_pixels."
)
SHARE_TAKEN = (
    "A worker's KV pool fits its share of the GPU, but that memory is not free. nvidia-smi shows "
    "what else uses the GPU. Stop that, or lower --gpu-memory-utilization."
)
_HOST_FULL = (
    "A worker's host has too little memory for its weights and pools. Lower kv_cache_bytes, "
    "encoder_cache_bytes or pixel_ring_bytes, or use fewer workers or a smaller model."
)


@dataclass(frozen=True, slots=True)
class MemoryReserve:
    """What a rank holds besides its KV pool, and the largest work that it must leave room for."""

    cache: EncoderCache | None = None
    work: tuple[Callable[[], None], ...] = ()


@contextmanager
def fitting(message: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(message) from error
    except (MemoryError, OSError, RuntimeError) as error:
        # On a CPU torch has no class for it, but quotes the system's words as mmap does.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise ConfigError(_HOST_FULL) from error
        raise


def cache_bytes(family: Family, config: Config, context: RankContext) -> int:
    """By default a wide model's cache also holds any one request of ordinary length."""
    tokens = min(config.max_model_len or family.decoder.context, _CACHED_TOKENS)
    needed = tokens * family.decoder.embedding_width * context.dtype.itemsize
    return config.encoder_cache_bytes or max(needed, _CACHE_BYTES)


def memory_of(config: Config, context: RankContext, reserve: MemoryReserve) -> Memory:
    if gpu := context.gpu:
        workspace = gpu.peak(reserve.work) + gpu.uncounted
        return Memory(gpu.total, gpu.used(), gpu.share, workspace)
    # The pools are not resident yet, so they count by their size.
    cache = reserve.cache.nbytes if reserve.cache else 0
    pools = cache + ("E" in context.role and config.pixel_ring_bytes)
    resident = psutil.Process().memory_info()
    used = resident.rss - getattr(resident, "shared", 0) + pools
    return Memory(usable_memory(), used, None)


def kv_blocks(family: Family, config: Config, context: RankContext, reserve: MemoryReserve) -> int:
    model = family.decoder
    heads = len(kv_heads_of(model.kv_heads, context.ranks.rank, context.ranks.size))
    block_bytes = 2 * model.layers * heads * model.head_dim * BLOCK_SIZE * context.dtype.itemsize
    blocks = room_for_kv(config, context.role, memory_of(config, context, reserve)) // block_bytes
    if not blocks:
        raise ConfigError(
            f"{context.id} has no room for a KV block of {block_bytes:,} bytes. Raise "
            "kv_cache_bytes or its share of memory."
        )
    useful = config.max_num_seqs * blocks_for(config.max_model_len or model.context)
    return blocks if config.kv_cache_bytes else min(blocks, useful)
