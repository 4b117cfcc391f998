"""epd's stages in this process, unsplit and on shares of the one device."""

from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

import torch

from epd.config import Config
from epd.errors import OutOfMemory
from epd.kernels.select import tower_kernels
from epd.models.family import PartPixels
from epd.worker.gpu import Gpu
from epd.worker.rank_context import RankContext
from gpu_check import limits
from tests.support.gpu import PretendGpu
from tests.support.relay import Relay

SHARES = {"E": 0.15, "P": 0.4, "D": 0.45}


def relay(work, shares):
    def gpu(share):
        return Gpu(work.device, share) if work.device.type == "cuda" else PretendGpu(share)

    scale = work.scale
    config = Config(
        max_num_seqs=scale.streams,
        max_num_batched_tokens=scale.step_tokens,
        max_model_len=2 * scale.step_tokens,
        lease_seconds=600,
    )
    contexts = (
        RankContext(f"{role}0", role, work.device, work.dtype, gpu(n)) for role, n in shares.items()
    )
    return closing(Relay(work.family(), config, contexts))


def answered(stages, asks):
    for ask in stages.run(asks):
        if ask.error:
            raise ask.error
    return asks


def one_by_one(stages, asks):
    """A request alone meets the same shapes in every topology, so even 16 bits round alike."""
    return [answered(stages, [ask])[0] for ask in asks]


def embeddings(work, ask):
    family, [pixels] = work.family(), ask.pixels.values()
    tower = family.load_tower(family.weights(), tower_kernels(work.device, work.dtype))
    return tower([PartPixels(torch.from_numpy(pixels).to(work.device))])[0].float().cpu()


def decode_seconds(work, stages):
    """The inter-token latency of one stream."""
    [ask] = answered(stages, work.streams(1, seed=100))
    return (ask.times[-1] - ask.times[1]) / (len(ask.times) - 2)


def prefill_speed(work, stages):
    """Operations a second, over prompts of one full step each."""
    tokens, count = work.scale.step_tokens, 4
    rounds = [[work.text(200 + count * r + n, tokens, 1) for n in range(count)] for r in range(3)]
    return count * limits.prefill_operations(work.scale, tokens) / _typical(work, stages, rounds)


def encode_speed(work, stages):
    """Operations a second, from pixels on the host to embeddings in the cache."""
    side, count = work.scale.image_side, 8
    rounds = [
        [
            replace(work.image(300 + count * r + n, side, side, 1), sampling=None)
            for n in range(count)
        ]
        for r in range(3)
    ]
    return count * limits.encode_operations(work.scale, side**2) / _typical(work, stages, rounds)


def streams_speed(work, stages):
    """Tokens a second, with the prompts' time included."""
    scale = work.scale
    rounds = [work.streams(scale.streams, seed) for seed in (1000, 2000, 3000)]
    return scale.streams * scale.stream_answer / _typical(work, stages, rounds)


def never_waits(work, stages):
    """Has torch raise whenever the host waits for the GPU, except for a step's own event."""
    settings = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.05}
    asks = work.streams(5, seed=400)
    for ask in asks[::2]:
        ask.sampling = replace(ask.sampling, **settings, frequency_penalty=0.1, logprobs=2)
    with _setting(torch.cuda.set_sync_debug_mode, "error", "default"):
        return all(ask.tokens[-1].finish for ask in answered(stages, asks))


def outlives_lack_of_memory(work, stages):
    long, short = work.text(500, work.scale.step_tokens - 8, 2), work.text(501, 5, 2)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (128 << 20)
    fraction = room / torch.cuda.get_device_properties(work.device).total_memory
    with _setting(torch.cuda.set_per_process_memory_fraction, fraction, 1.0):
        stages.run([short, long])
    return isinstance(long.error, OutOfMemory) and len(short.tokens) == 2


def _typical(work, stages, rounds):
    return median(limits.seconds(work.device, lambda r=r: answered(stages, r)) for r in rounds)


@contextmanager
def _setting(set_to, value, afterwards):
    set_to(value)
    try:
        yield
    finally:
        set_to(afterwards)
