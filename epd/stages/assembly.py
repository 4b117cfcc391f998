"""Load what a role needs onto a device, and size its pools."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import psutil
import torch

from epd.config import Config, Role
from epd.engine.blocks import BlockPool
from epd.engine.engine import Engine
from epd.engine.grammar import Vocabulary
from epd.engine.replay import Graphs, buckets
from epd.engine.runner import Runner, StepInput
from epd.engine.scheduler import Scheduler
from epd.engine.sequence import blocks_for
from epd.errors import ConfigError
from epd.kernels.batch import Segment
from epd.kernels.device import finish
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.models.decoder import Decoder
from epd.models.decoder_config import kv_heads_of
from epd.models.family import Family
from epd.models.ranks import Ranks
from epd.models.weights import Weights
from epd.params.handover import KvLayout
from epd.params.prompt import BLOCK_SIZE
from epd.stages.budget import Memory, room_for_kv, usable_memory
from epd.stages.encoder_cache import EncoderCache
from epd.stages.follower import Follower
from epd.stages.gpu import Gpu
from epd.stages.kv_exchange import KvExchange
from epd.stages.messages import Capacity
from epd.stages.pipeline import Language, Pipeline, Vision
from epd.stages.pixel_inbox import PixelInbox
from epd.stages.profiling import largest_batch, largest_step
from epd.transfer.peer import PeerRegion
from epd.transfer.region import LocalRegion, Place
from epd.transfer.ring import Ring
from epd.transfer.tensors import region_of
from epd.transfer.transfers import Transfers

_CACHE_BYTES = 256 << 20
_CACHED_TOKENS = 32_768
_SHARE_TOO_SMALL = (
    "A worker's share of its GPU does not hold its weights and its largest step. Raise its "
    "num_gpus or tensor_parallel_size, or lower max_num_batched_tokens, max_num_seqs or max_pixels."
)
_SHARE_TAKEN = (
    "A worker's KV pool fits its share of the GPU, but that memory is not free. nvidia-smi shows "
    "what else uses the GPU. Stop that, or lower --gpu-memory-utilization."
)
_HOST_FULL = (
    "A worker's host has too little memory for its weights and pools. Lower kv_cache_bytes, "
    "encoder_cache_bytes or pixel_ring_bytes, or use fewer workers or a smaller model."
)


@dataclass(frozen=True, slots=True)
class Seat:
    """Where one rank of a worker runs."""

    id: str
    role: Role
    device: torch.device
    dtype: torch.dtype
    gpu: Gpu | None = None
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def on_cpu(self) -> bool:
        return self.gpu is None


@dataclass(frozen=True, slots=True)
class _Load:
    """What a rank holds besides its KV pool, and the largest work that it must leave room for."""

    cache: EncoderCache | None = None
    work: tuple[Callable[[], None], ...] = ()


@contextmanager
def _fitting(message: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(message) from error
    except (MemoryError, OSError, RuntimeError) as error:
        # On a CPU torch has no class for it, but quotes the system's words as mmap does.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise ConfigError(_HOST_FULL) from error
        raise


@_fitting(_SHARE_TOO_SMALL)
def assemble(family: Family, config: Config, seat: Seat) -> tuple[Pipeline, Capacity]:
    """For rank 0. An encoder loads only the vision tower, and the other stages only the decoder."""
    transfers = _open_transfers(config, seat)
    vision = cache = language = kv_tokens = None
    kernel_names, load = [], _Load()
    if "E" in seat.role:
        kernels = tower_kernels(seat.device, seat.dtype, config.quantization == "int8")
        vision = Vision(
            family.load_tower(Weights.of(family), kernels),
            kernels,
            PixelInbox(Ring(config.pixel_ring_bytes), transfers),
            max_batch_tokens=64 if seat.on_cpu else 2048,  # a CPU gains nothing from more
        )
        kernel_names.append(kernels.name)
        batch = family, config.mm_processor_kwargs, vision.tower, vision.max_batch_tokens
        load = _Load(work=(partial(largest_batch, *batch, seat.device),))
    if seat.role != "D":
        width, model = family.decoder.embedding_width, family.checkpoint.identity
        cache = EncoderCache(
            _cache_bytes(family, config, seat), width, seat.dtype, seat.device, model
        )
        transfers.register(cache.region)
        load = replace(load, cache=cache)
    if seat.role == "E":
        room_for_kv(config, seat.role, _memory(config, seat, load))  # it has none, but must fit
    else:
        language = _language(family, config, seat, transfers, load)
        kv_tokens = language.engine.scheduler.pool.size * BLOCK_SIZE
        kernel_names.append(language.engine.runner.decoder.kernels.name)
    pipeline = Pipeline(
        seat.role,
        transfers,
        config.lease_seconds,
        time.monotonic,
        vision=vision,
        cache=cache,
        language=language,
    )
    return pipeline, Capacity(kv_tokens, " and ".join(dict.fromkeys(kernel_names)), transfers.reach)


@_fitting(_SHARE_TOO_SMALL)
def assemble_follower(family: Family, config: Config, seat: Seat) -> Follower:
    """For every other rank, while rank 0 runs `assemble`."""
    transfers = _open_transfers(config, seat)
    runner, region, _ = _load_shard(family, config, seat, transfers, _Load())
    return Follower(runner, region, transfers)


def _open_transfers(config: Config, seat: Seat) -> Transfers:
    enter = partial(torch.cuda.set_device, seat.device) if seat.device.type == "cuda" else None
    transfers = Transfers(
        seat.id, config.transport, config.lease_seconds, time.monotonic, enter_gpu=enter
    )
    if transfers.reach.nixl:  # enough to take a fast link about as long as a poll
        nbytes = (8 if seat.on_cpu else 64) << 20
        transfers.measure_links(
            region_of(torch.empty(1, nbytes, dtype=torch.uint8, device=seat.device))
        )
    return transfers


def _language(
    family: Family, config: Config, seat: Seat, transfers: Transfers, load: _Load
) -> Language:
    model, checkpoint = family.decoder, family.checkpoint
    runner, region, places = _load_shard(family, config, seat, transfers, load)
    peers = [PeerRegion(places[rank], seat.ranks, rank) for rank in range(1, seat.ranks.size)]
    pool = BlockPool(runner.blocks)
    scheduler = Scheduler(pool, config.max_num_seqs, config.step_tokens(seat.on_cpu))
    vocabulary = Vocabulary(checkpoint, model.vocab_size)
    table = load.cache.table if load.cache else None
    engine = Engine(scheduler, runner, vocabulary, table, runs_ahead=not seat.on_cpu)
    dtype = str(seat.dtype).removeprefix("torch.")
    shape = model.kv_heads, model.layers, BLOCK_SIZE, model.head_dim
    layout = KvLayout(*shape, dtype, checkpoint.identity)
    return Language(engine, KvExchange(layout, pool, [region, *peers], transfers), peers)


def _load_shard(
    family: Family, config: Config, seat: Seat, transfers: Transfers, load: _Load
) -> tuple[Runner, LocalRegion, list[Place]]:
    """This rank's share of the decoder and its KV pool, and where every rank's pool lies."""
    kernels = decoder_kernels(seat.device, seat.dtype, config.quantization == "int8")
    ranks = seat.ranks
    decoder = Decoder(family.decoder, Weights.of(family), kernels, ranks)
    graphs = _graphs(config, seat, decoder)
    widest = graphs and replace(graphs, sizes=graphs.sizes[-1:])  # the others reuse its memory
    step = partial(
        largest_step, decoder, widest, config.max_num_seqs, config.step_tokens(seat.on_cpu)
    )
    blocks = _kv_blocks(family, config, seat, replace(load, work=(*load.work, step)))
    with _fitting(_SHARE_TAKEN):
        runner = Runner(decoder, min(ranks.all_gather(blocks)), graphs)
    runner.forward(StepInput([Segment(0, 1, [0])], [0], [], [0]), None)  # pages its code in
    finish(seat.device)
    transfers.register(region := region_of(runner.kv))
    if any(ranks.all_gather(region.place.staged)):
        transfers.stage()
    gathered = ranks.all_gather((replace(region.place, agent=transfers.name), transfers.agents))
    transfers.agents = {name: data for _, agents in gathered for name, data in agents.items()}
    return runner, region, [place for place, _ in gathered]


def _graphs(config: Config, seat: Seat, decoder: Decoder) -> Graphs | None:
    if not (seat.gpu and "D" in seat.role and seat.gpu.can_capture(decoder.kernels)):
        return None
    sizes = buckets(min(config.max_num_seqs, config.step_tokens(seat.on_cpu)))
    return Graphs(seat.gpu.capture, sizes, blocks_for(decoder.config.context))


def _cache_bytes(family: Family, config: Config, seat: Seat) -> int:
    """By default a wide model's cache also holds any one request of ordinary length."""
    tokens = min(config.max_model_len or family.decoder.context, _CACHED_TOKENS)
    needed = tokens * family.decoder.embedding_width * seat.dtype.itemsize
    return config.encoder_cache_bytes or max(needed, _CACHE_BYTES)


def _memory(config: Config, seat: Seat, load: _Load) -> Memory:
    if gpu := seat.gpu:
        workspace = gpu.peak(load.work) + gpu.uncounted
        return Memory(gpu.total, gpu.used(), gpu.share, workspace)
    # The pools are not resident yet, so they count by their size.
    cache = load.cache.nbytes if load.cache else 0
    pools = cache + ("E" in seat.role and config.pixel_ring_bytes)
    resident = psutil.Process().memory_info()
    used = resident.rss - getattr(resident, "shared", 0) + pools
    return Memory(usable_memory(), used, None)


def _kv_blocks(family: Family, config: Config, seat: Seat, load: _Load) -> int:
    model = family.decoder
    heads = len(kv_heads_of(model.kv_heads, seat.ranks.rank, seat.ranks.size))
    block_bytes = 2 * model.layers * heads * model.head_dim * BLOCK_SIZE * seat.dtype.itemsize
    blocks = room_for_kv(config, seat.role, _memory(config, seat, load)) // block_bytes
    if not blocks:
        raise ConfigError(
            f"{seat.id} has no room for a KV block of {block_bytes:,} bytes. Raise kv_cache_bytes "
            "or its share of memory."
        )
    useful = config.max_num_seqs * blocks_for(config.max_model_len or model.context)
    return blocks if config.kv_cache_bytes else min(blocks, useful)
