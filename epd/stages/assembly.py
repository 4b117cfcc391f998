"""Load what a role needs onto a device."""

import time
from dataclasses import replace
from functools import partial

import torch

from epd.config import Config
from epd.engine.blocks import BlockPool
from epd.engine.engine import Engine
from epd.engine.grammar import Vocabulary
from epd.engine.replay import Graphs, buckets
from epd.engine.runner import Runner, StepInput
from epd.engine.scheduler import Scheduler
from epd.engine.sequence import blocks_for
from epd.kernels.batch import Segment
from epd.kernels.device import finish
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.models.decoder import Decoder
from epd.models.family import Family
from epd.models.weights import Weights
from epd.params.handover import KvLayout
from epd.params.prompt import BLOCK_SIZE
from epd.stages.budget import room_for_kv
from epd.stages.encoder_cache import EncoderCache
from epd.stages.follower import Follower
from epd.stages.kv_exchange import KvExchange
from epd.stages.messages import Capacity
from epd.stages.pipeline import Language, Pipeline, Vision
from epd.stages.pixel_inbox import PixelInbox
from epd.stages.profiling import largest_batch, largest_step
from epd.stages.seat import Seat
from epd.stages.sizing import (
    SHARE_TAKEN,
    SHARE_TOO_SMALL,
    Burden,
    cache_bytes,
    fitting,
    kv_blocks,
    memory_of,
)
from epd.transfer.peer import PeerRegion
from epd.transfer.region import LocalRegion, Place
from epd.transfer.ring import Ring
from epd.transfer.tensors import region_of
from epd.transfer.transfers import Transfers


@fitting(SHARE_TOO_SMALL)
def assemble(family: Family, config: Config, seat: Seat) -> tuple[Pipeline, Capacity]:
    """For rank 0. An encoder loads only the vision tower, and the other stages only the decoder."""
    transfers = _open_transfers(config, seat)
    vision = cache = language = kv_tokens = None
    kernel_names, burden = [], Burden()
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
        burden = Burden(work=(partial(largest_batch, *batch, seat.device),))
    if seat.role != "D":
        width, model = family.decoder.embedding_width, family.checkpoint.identity
        cache = EncoderCache(
            cache_bytes(family, config, seat), width, seat.dtype, seat.device, model
        )
        transfers.register(cache.region)
        burden = replace(burden, cache=cache)
    if seat.role == "E":
        room_for_kv(config, seat.role, memory_of(config, seat, burden))  # it has none, but must fit
    else:
        language = _language(family, config, seat, transfers, burden)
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


@fitting(SHARE_TOO_SMALL)
def assemble_follower(family: Family, config: Config, seat: Seat) -> Follower:
    """For every other rank, while rank 0 runs `assemble`."""
    transfers = _open_transfers(config, seat)
    runner, region, _ = _load_shard(family, config, seat, transfers, Burden())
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
    family: Family, config: Config, seat: Seat, transfers: Transfers, burden: Burden
) -> Language:
    model, checkpoint = family.decoder, family.checkpoint
    runner, region, places = _load_shard(family, config, seat, transfers, burden)
    peers = [PeerRegion(places[rank], seat.ranks, rank) for rank in range(1, seat.ranks.size)]
    pool = BlockPool(runner.blocks)
    scheduler = Scheduler(pool, config.max_num_seqs, config.step_tokens(seat.on_cpu))
    vocabulary = Vocabulary(checkpoint, model.vocab_size)
    table = burden.cache.table if burden.cache else None
    engine = Engine(scheduler, runner, vocabulary, table, runs_ahead=not seat.on_cpu)
    dtype = str(seat.dtype).removeprefix("torch.")
    shape = model.kv_heads, model.layers, BLOCK_SIZE, model.head_dim
    layout = KvLayout(*shape, dtype, checkpoint.identity)
    return Language(engine, KvExchange(layout, pool, [region, *peers], transfers), peers)


def _load_shard(
    family: Family, config: Config, seat: Seat, transfers: Transfers, burden: Burden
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
    blocks = kv_blocks(family, config, seat, replace(burden, work=(*burden.work, step)))
    with fitting(SHARE_TAKEN):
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
