"""Load what a role needs onto a device."""

import time
from dataclasses import replace
from functools import partial

import torch

from epd.config import Config
from epd.engine.cache.manager import CacheManager
from epd.engine.core import Engine
from epd.engine.cuda_graphs import GraphConfig, buckets, piecewise_buckets
from epd.engine.runner import Runner, StepInput
from epd.engine.sampling.grammar import Vocabulary
from epd.engine.sampling.grammar_compiler import GrammarCompiler
from epd.engine.scheduler import Scheduler
from epd.kernels.batch import SequenceSlice
from epd.kernels.device import finish
from epd.kernels.reference import Kernels
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.layers.decoder import Decoder
from epd.models.family import Family, VisionTower
from epd.protocol.findings import Finding
from epd.protocol.messages import Capacity
from epd.protocol.prompt import blocks_for
from epd.stages.encoder_cache import EncoderCache
from epd.stages.kv_exchange import KvExchange
from epd.stages.pixel_inbox import PixelInbox
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.peer import PeerRegion
from epd.transfer.region import LocalRegion, MemoryDescriptor
from epd.transfer.tensors import region_of
from epd.transfer.transfers import Transfers
from epd.worker.adapters import AdapterStore
from epd.worker.budget import room_for_kv
from epd.worker.follower import Follower
from epd.worker.footprint import PROBE_BYTES, TOWER_BATCH_TOKENS, encoder_cache_bytes
from epd.worker.largest_work import Trial, tower_work
from epd.worker.pipeline import LanguageModel, Pipeline, VisionEncoder
from epd.worker.profiling import largest_step
from epd.worker.rank_context import RankContext
from epd.worker.self_check import SelfCheck
from epd.worker.sizing import (
    SHARE_TAKEN,
    MemoryReserve,
    cache_blocks,
    fitting,
    largest_chunk,
    memory_of,
    within_share,
)
from epd.worker.speculation import DraftWeights, load_draft_weights, speculator_for


@within_share
def assemble(family: Family, config: Config, rank: RankContext) -> tuple[Pipeline, Capacity]:
    """For rank 0. An encoder loads only the vision tower, and the other stages only the decoder."""
    check = SelfCheck(rank)
    transfers, store = open_transfers(config, rank, check), AdapterStore(config)
    vision = cache = language = kv_tokens = None
    kernel_names, reserve = [], MemoryReserve()
    if "E" in rank.role:
        kernels = tower_kernels(rank.device, rank.dtype, config.quantization)
        vision = VisionEncoder(
            check.tower(family, kernels, partial(_load_tower, family, kernels, store)),
            kernels,
            PixelInbox(BufferPool(config.pixel_ring_bytes), transfers),
            max_batch_tokens=64
            if rank.on_cpu
            else TOWER_BATCH_TOKENS,  # a CPU gains nothing from more
            runs_ahead=not rank.on_cpu,
        )
        kernel_names.append(kernels.name)
        reserve = MemoryReserve(work=(partial(tower_work, family, config, vision, rank.device),))
    if rank.role != "D":
        width, model = family.decoder.embedding_width, family.checkpoint.identity
        nbytes = encoder_cache_bytes(family, config, rank.dtype.itemsize)
        cache = EncoderCache(nbytes, width, rank.dtype, rank.device, model)
        transfers.register(cache.region)
        reserve = replace(reserve, cache=cache)
    if rank.role == "E":
        # An encoder has no KV, but this also raises if what it has loaded is over its budget.
        room_for_kv(config, rank.role, memory_of(config, rank, reserve))
    else:
        language = _language(family, config, rank, transfers, reserve, store, check)
        kv_tokens = language.engine.cache.capacity(largest_chunk(family, config, rank))
        kernel_names.append(language.engine.runner.decoder.kernels.name)
    pipeline = Pipeline(
        rank.role,
        transfers,
        config.lease_seconds,
        time.monotonic,
        vision=vision,
        cache=cache,
        language=language,
        store=store,
    )
    if transfers.refusal:
        problem = f"refused GPU memory ({transfers.refusal})"
        check.note(Finding("NIXL", problem, "tensors are staged through the host"), is_logged=True)
    names = " and ".join(dict.fromkeys(kernel_names))
    return pipeline, Capacity(kv_tokens, names, transfers.transports, check.fallbacks)


@within_share
def assemble_follower(family: Family, config: Config, rank: RankContext) -> Follower:
    """For every other rank, while rank 0 runs `assemble`."""
    check = SelfCheck(rank)
    transfers = open_transfers(config, rank, check)
    runner, _, region, _ = _load_shard(
        family, config, rank, transfers, MemoryReserve(), AdapterStore(config), check
    )
    return Follower(runner, region, transfers)


def open_transfers(
    config: Config, rank: RankContext, check: SelfCheck, always_pulls: bool = False
) -> Transfers:
    """NIXL must pass a pull in GPU memory, or with `always_pulls` in any, to stay in use."""
    enter = partial(torch.cuda.set_device, rank.device) if rank.device.type == "cuda" else None
    timing = config.lease_seconds, time.monotonic
    transfers = Transfers(rank.id, config.transport, *timing, enter_gpu=enter)
    must_pull = False
    if transfers.transports.nixl:
        # Large enough that a read over a fast link takes about as long as one poll.
        nbytes = 8 << 20 if rank.on_cpu else PROBE_BYTES
        scratch = region_of(torch.empty(1, nbytes, dtype=torch.uint8, device=rank.device))
        transfers.measure_links(scratch)
        must_pull = always_pulls or scratch.descriptor.memory == "VRAM"
    elif enter and config.transport == "auto":
        finding = Finding("NIXL", "cannot be used", "tensors travel by shared memory or inline")
        check.note(finding, is_logged=True)
    if check.pulls(transfers if must_pull else None):
        return transfers
    transfers.close()
    return Transfers(rank.id, "shm", *timing, enter_gpu=enter)


def _load_tower(family: Family, kernels: Kernels, store: AdapterStore) -> VisionTower:
    kernels.tower_lora = store.slots_for(kernels)
    return family.load_tower(store.watching(family.weights()), kernels)


def _language(
    family: Family,
    config: Config,
    rank: RankContext,
    transfers: Transfers,
    reserve: MemoryReserve,
    store: AdapterStore,
    check: SelfCheck,
) -> LanguageModel:
    model, checkpoint = family.decoder, family.checkpoint
    runner, draft, region, descriptors = _load_shard(
        family, config, rank, transfers, reserve, store, check
    )
    peers = [PeerRegion(descriptors[n], rank.ranks, n) for n in range(1, rank.ranks.size)]
    cache = CacheManager(model.cache_groups, runner.blocks)
    step_tokens, max_loras = (
        config.step_tokens(rank.on_cpu),
        config.max_loras if config.enable_lora else None,
    )
    scheduler = Scheduler(cache, config.max_num_seqs, step_tokens, max_loras)
    grammars = GrammarCompiler(Vocabulary(checkpoint, model.vocab_size), config.sandbox_limits)
    grammars.warm_up()
    table = reserve.cache.table if reserve.cache else None
    speculator = speculator_for(config, rank, runner, draft)
    engine = Engine(scheduler, runner, grammars, table, not rank.on_cpu, store.adapters, speculator)
    exchange = KvExchange(runner, checkpoint.identity, [region, *peers], transfers)
    return LanguageModel(engine, exchange, peers)


def _load_shard(
    family: Family,
    config: Config,
    rank: RankContext,
    transfers: Transfers,
    reserve: MemoryReserve,
    store: AdapterStore,
    check: SelfCheck,
) -> tuple[Runner, DraftWeights | None, LocalRegion, list[MemoryDescriptor]]:
    """This rank's share of the decoder and its cache pools, and where every rank's pools lie."""
    kernels = decoder_kernels(rank.device, rank.dtype, config.quantization)
    ranks = rank.ranks
    weights = store.watching(family.weights())
    decoder = check.decoder(
        kernels, lambda: Decoder(family.decoder, weights, kernels, ranks, store.slots_for(kernels))
    )
    if (graphs := _graphs(config, rank, decoder)) and not check.replays(decoder, graphs):
        graphs, config = None, config.model_copy(update={"enforce_eager": True})
    step = partial(_step_work, family, config, rank, decoder)
    reserve = replace(reserve, work=(*reserve.work, step))
    if graphs:
        reserve = replace(reserve, graphs=graphs.count(len(decoder.config.layers)))
    draft = load_draft_weights(config, rank, decoder, family.weights(), reserve)
    blocks = cache_blocks(family, config, rank, reserve)
    offers = ranks.all_gather(blocks)
    with fitting(SHARE_TAKEN):
        runner = Runner(
            decoder, {name: min(each[name] for each in offers) for name in blocks}, graphs
        )
    warm_up = StepInput(runner.in_every_group(SequenceSlice(0, 1, [0])), [0], [], [0])
    runner.forward(warm_up, None)  # so that no request waits for its code to be paged in
    finish(rank.device)
    transfers.register(region := region_of(runner.memory))
    if any(ranks.all_gather(region.descriptor.staged)):
        transfers.stage()
    gathered = ranks.all_gather(
        (replace(region.descriptor, agent=transfers.name), transfers.agents)
    )
    transfers.agents = {name: data for _, agents in gathered for name, data in agents.items()}
    return runner, draft, region, [descriptor for descriptor, _ in gathered]


def _step_work(
    family: Family, config: Config, rank: RankContext, decoder: Decoder, divisor: int
) -> Trial:
    limits = config.step_tokens(rank.on_cpu), config.max_num_seqs
    tokens, sequences = (max(limit // divisor, 1) for limit in limits)
    config = config.model_copy(update={"max_num_batched_tokens": tokens, "max_num_seqs": sequences})
    graphs = _graphs(config, rank, decoder)
    widest = graphs and graphs.widest()
    return Trial(
        f"max_num_batched_tokens to {tokens} and max_num_seqs to {sequences}",
        partial(largest_step, decoder, widest, sequences, largest_chunk(family, config, rank)),
    )


def _graphs(config: Config, rank: RankContext, decoder: Decoder) -> GraphConfig | None:
    if config.enforce_eager:
        return None
    if not (rank.gpu and rank.gpu.can_capture(decoder.kernels)):
        return None
    tokens, width = config.step_tokens(rank.on_cpu), blocks_for(decoder.config.context)
    sizes = buckets(min(config.max_num_seqs, tokens)) if "D" in rank.role else []
    return GraphConfig(rank.gpu.capture, sizes, width, piecewise_buckets(tokens))
