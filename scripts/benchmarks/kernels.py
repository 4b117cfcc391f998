"""The kernels beside this machine's limits, and the scheduler's growth. See scripts/benchmark."""

import argparse
import statistics
import time
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from epd.cluster.process import keep_freed_memory
from epd.config import DEFAULT_MODEL
from epd.engine.cache.manager import CacheManager
from epd.engine.request import Request, Status
from epd.engine.runner import Runner, StepInput
from epd.engine.scheduler import Scheduler
from epd.kernels.batch import SequenceSlice
from epd.kernels.cpu.build import load_library
from epd.kernels.cpu.integer import Integers
from epd.kernels.cpu.structs import variant_flags
from epd.kernels.select import decoder_kernels, fastest_dtype, tower_kernels
from epd.layers.caches import PagedKv, group_caches
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.family import PartPixels
from epd.models.hub import open_model
from epd.protocol.messages import Job
from epd.protocol.prompt import Prompt
from epd.protocol.sampling import Sampling

CPU = torch.device("cpu")
CONTEXT = 128
PROMPT = 512
TILE_OPERATIONS = 214e9


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Limits:
    """The machine's peak rates. They vary on a shared machine, so measure them beside every run."""

    def __init__(self, dtype, int8):
        source = str(Path(__file__).with_name("limits.c"))
        self._c = c = load_library([source], variant_flags(dtype, int8), "native")
        c.multiply_add.argtypes, c.multiply_add.restype = [c_int64, c_float, c_int], c_double
        c.multiply_add_integers.argtypes = [c_int64, c_int, c_int]
        c.multiply_add_integers.restype = c_double
        integers = decoder_kernels(CPU, dtype, "int8" if int8 else None).integers
        self._bits = 8 if integers is Integers.BYTES else 16 if integers or int8 else None
        c.read_all.argtypes, c.read_all.restype = [c_void_p, c_int64, c_int], c_double
        self._data = torch.ones(1 << 27)

    def arithmetic(self):
        if self._bits:
            return self._rate(self._c.multiply_add_integers, 50_000_000, self._bits)
        return self._rate(self._c.multiply_add, 50_000_000, 0.5)

    def bandwidth(self):
        return self._rate(self._c.read_all, self._data.data_ptr(), self._data.nbytes)

    def _rate(self, function, *arguments):
        start = time.perf_counter()
        return function(*arguments, torch.get_num_threads()) / (time.perf_counter() - start)


def workloads(family, limits, dtype, int8):
    """For each workload: a name, a call, its operations or bytes, their limit, and the repeats."""
    c = family.decoder
    decoder = Decoder(
        c, family.weights(), decoder_kernels(CPU, dtype, "int8" if int8 else None), Ranks()
    )
    runner = Runner(decoder, 16 * 9)
    runner.memory.zero_()
    layers, mixer, mlp = len(c.layers), c.layers[0].mixer, c.layers[0].feed_forward
    attention = 2 * (mixer.heads + mixer.kv_heads) * mixer.head_dim
    body, head = layers * c.width * (attention + 3 * mlp.width), c.vocab_size * c.width

    def step(rows):
        slices = [SequenceSlice(CONTEXT, 1, range(9 * i, 9 * i + 9)) for i in range(rows)]
        return partial(
            runner.forward,
            StepInput(runner.in_every_group(*slices), [7] * rows, [], range(rows)),
            None,
        )

    size = 1 if int8 else dtype.itemsize
    yield "decode, one stream", step(1), (body + head) * size, limits.bandwidth, 20
    yield "decode, 16 streams", step(16), 2 * 16 * (body + head), limits.arithmetic, 5
    prompt = StepInput(
        runner.in_every_group(SequenceSlice(0, PROMPT, range(PROMPT // 16))), range(PROMPT), [], [0]
    )
    operations = 2 * PROMPT * (body + layers * PROMPT * mixer.heads * mixer.head_dim)
    run = partial(runner.forward, prompt, None)
    yield f"prefill, {PROMPT} tokens", run, operations, limits.arithmetic, 1
    tower = family.load_tower(family.weights(), tower_kernels(CPU, dtype, "int8" if int8 else None))
    tile = [PartPixels(torch.randint(256, (1, 512, 512, 3), dtype=torch.uint8), None)]
    yield "encode, one tile", partial(tower, tile), TILE_OPERATIONS, limits.arithmetic, 1


def scheduler_step(requests):
    """Seconds to schedule and finish one token for each of so many `requests`."""
    cache = CacheManager(group_caches([PagedKv(1, 1)]), {"kv": requests * 32})
    scheduler = Scheduler(cache, requests, requests * CONTEXT)
    for n in range(requests):
        job = Job(Prompt((n,) * CONTEXT), Sampling(max_tokens=99), (0, n))
        scheduler.add(Request(str(n), job, status=Status.DECODING).sequences[0])

    def step():
        scheduler.admit()
        for chunk in scheduler.schedule().chunks:
            scheduler.finish(chunk)
            chunk.sequence.tokens.append(0)

    return statistics.median(seconds(step) for _ in range(64))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    family, dtype = open_model(DEFAULT_MODEL), getattr(torch, fastest_dtype(CPU))
    keep_freed_memory()
    table = Table("workload", "weights", "ms", "rate", "limit", "share")
    for int8 in (False, True):
        limits = Limits(dtype, int8)
        for name, run, amount, limit, repeats in workloads(family, limits, dtype, int8):
            pairs = [
                (statistics.median(seconds(run) for _ in range(repeats)), limit()) for _ in rounds
            ]
            took, most = map(statistics.median, zip(*pairs, strict=True))
            unit = "GB/s" if limit == limits.bandwidth else "GOP/s"
            rates = (f"{rate / 1e9:.0f} {unit}" for rate in (amount / took, most))
            share = f"{amount / took / most:.0%}"
            table.add_row(name, "int8" if int8 else "16-bit", f"{took * 1e3:.1f}", *rates, share)
    pairs = [(scheduler_step(25), scheduler_step(250)) for _ in rounds]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    Console(width=100).print(
        table,
        f"A scheduler step takes {few * 1e3:.3f} ms for 25 requests, and {many / few:.1f} times "
        "that for 250.",
    )


if __name__ == "__main__":
    main()
