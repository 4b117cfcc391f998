"""Load what a role needs onto a device, and size its pools."""

import time
from dataclasses import dataclass, field, replace

import psutil
import torch

from epd.config import Config, Role
from epd.engine.blocks import BlockPool
from epd.engine.engine import Engine
from epd.engine.grammar import Vocabulary
from epd.engine.runner import Runner, StepInput
from epd.engine.scheduler import Scheduler
from epd.engine.sequence import blocks_for
from epd.errors import ConfigError
from epd.kernels.batch import Segment
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.models.decoder import Decoder
from epd.models.decoder_config import kv_heads_of
from epd.models.family import Family
from epd.models.ranks import Ranks
from epd.models.weights import Weights
from epd.params.handover import KvLayout
from epd.params.prompt import BLOCK_SIZE
from epd.stages.budget import Memory, room_for_kv
from epd.stages.encoder_cache import EncoderCache
from epd.stages.follower import Follower
from epd.stages.kv_exchange import KvExchange
from epd.stages.messages import Capacity
from epd.stages.pipeline import Language, Pipeline, Vision
from epd.stages.pixel_inbox import PixelInbox
from epd.transfer.peer import PeerRegion
from epd.transfer.region import LocalRegion, Place
from epd.transfer.ring import Ring
from epd.transfer.tensors import region_of
from epd.transfer.transfers import Transfers

_CACHE_BYTES = 256 << 20
_CACHED_TOKENS = 32_768


@dataclass(frozen=True, slots=True)
class Seat:
    """Where one rank of a worker runs."""

    id: str
    role: Role
    device: torch.device
    dtype: torch.dtype
    gpu_share: float = 1.0
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


def assemble(family: Family, config: Config, seat: Seat) -> tuple[Pipeline, Capacity]:
    """For rank 0. An encoder loads only the vision tower, and the other stages only the decoder."""
    transfers = _open_transfers(config, seat)
    vision = cache = language = kv_tokens = None
    kernel_names = []
    if "E" in seat.role:
        kernels = tower_kernels(seat.device, seat.dtype, config.quantization == "int8")
        vision = Vision(
            family.load_tower(Weights.of(family), kernels),
            kernels,
            PixelInbox(Ring(config.pixel_ring_bytes), transfers),
            max_batch_tokens=64 if seat.on_cpu else 2048,  # a CPU gains nothing from more
        )
        kernel_names.append(kernels.name)
    if seat.role != "D":
        width, model = family.decoder.embedding_width, family.checkpoint.identity
        cache = EncoderCache(
            _cache_bytes(family, config, seat), width, seat.dtype, seat.device, model
        )
        transfers.register(cache.region)
    if seat.role == "E":
        room_for_kv(config, seat.role, _memory(config, seat, cache))  # it has none, but must fit
    else:
        language = _language(family, config, seat, transfers, cache)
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


def assemble_follower(family: Family, config: Config, seat: Seat) -> Follower:
    """For every other rank, while rank 0 runs `assemble`."""
    transfers = _open_transfers(config, seat)
    runner, region, _ = _load_shard(family, config, seat, transfers, None)
    return Follower(runner, region, transfers)


def _open_transfers(config: Config, seat: Seat) -> Transfers:
    return Transfers(seat.id, config.transport, config.lease_seconds, time.monotonic)


def _language(
    family: Family, config: Config, seat: Seat, transfers: Transfers, cache: EncoderCache | None
) -> Language:
    model, checkpoint = family.decoder, family.checkpoint
    runner, region, places = _load_shard(family, config, seat, transfers, cache)
    peers = [PeerRegion(places[rank], seat.ranks, rank) for rank in range(1, seat.ranks.size)]
    pool = BlockPool(len(runner.kv))
    step_tokens = config.max_num_batched_tokens or (512 if seat.on_cpu else 4096)
    scheduler = Scheduler(pool, config.max_num_seqs, step_tokens)
    vocabulary = Vocabulary(checkpoint, model.vocab_size)
    engine = Engine(scheduler, runner, vocabulary, cache.table if cache else None)
    dtype = str(seat.dtype).removeprefix("torch.")
    shape = model.kv_heads, model.layers, BLOCK_SIZE, model.head_dim
    layout = KvLayout(*shape, dtype, checkpoint.identity)
    return Language(engine, KvExchange(layout, pool, [region, *peers], transfers), peers)


def _load_shard(
    family: Family, config: Config, seat: Seat, transfers: Transfers, cache: EncoderCache | None
) -> tuple[Runner, LocalRegion, list[Place]]:
    """This rank's share of the decoder and its KV pool, and where every rank's pool lies."""
    kernels = decoder_kernels(seat.device, seat.dtype, config.quantization == "int8")
    ranks = seat.ranks
    decoder = Decoder(family.decoder, Weights.of(family), kernels, ranks)
    runner = Runner(decoder, min(ranks.all_gather(_kv_blocks(family, config, seat, cache))))
    runner.forward(StepInput([Segment(0, 1, [0])], [0], [], [0]), None)  # pages its code in
    transfers.register(region := region_of(runner.kv))
    gathered = ranks.all_gather((replace(region.place, agent=transfers.name), transfers.agents))
    transfers.agents = {name: data for _, agents in gathered for name, data in agents.items()}
    return runner, region, [place for place, _ in gathered]


def _cache_bytes(family: Family, config: Config, seat: Seat) -> int:
    """By default a wide model's cache also holds any one request of ordinary length."""
    tokens = min(config.max_model_len or family.decoder.context, _CACHED_TOKENS)
    needed = tokens * family.decoder.embedding_width * seat.dtype.itemsize
    return config.encoder_cache_bytes or max(needed, _CACHE_BYTES)


def _memory(config: Config, seat: Seat, cache: EncoderCache | None) -> Memory:
    if not seat.on_cpu:
        total = torch.cuda.get_device_properties(seat.device).total_memory
        return Memory(total, torch.cuda.memory_allocated(seat.device), seat.gpu_share)
    # The pools are not resident yet, so they count by their size.
    pools = (cache.nbytes if cache else 0) + ("E" in seat.role and config.pixel_ring_bytes)
    resident = psutil.Process().memory_info()
    used = resident.rss - getattr(resident, "shared", 0) + pools
    return Memory(psutil.virtual_memory().total, used, None)


def _kv_blocks(family: Family, config: Config, seat: Seat, cache: EncoderCache | None) -> int:
    model = family.decoder
    heads = len(kv_heads_of(model.kv_heads, seat.ranks.rank, seat.ranks.size))
    block_bytes = 2 * model.layers * heads * model.head_dim * BLOCK_SIZE * seat.dtype.itemsize
    blocks = room_for_kv(config, seat.role, _memory(config, seat, cache)) // block_bytes
    if not blocks:
        raise ConfigError(
            f"{seat.id} has no room for a KV block of {block_bytes:,} bytes. Raise kv_cache_bytes "
            "or its share of memory."
        )
    useful = config.max_num_seqs * blocks_for(config.max_model_len or model.context)
    return blocks if config.kv_cache_bytes else min(blocks, useful)
