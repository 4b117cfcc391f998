"""Quantised weights against 16 bits, on a 2B model's shape. See scripts/benchmark.

The decoder is Qwen3-VL-2B's, with seeded weights. As in published checkpoints, the embedding table,
which is also the head, stays in 16 bits.
"""

import argparse
import statistics
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from rich.console import Console
from rich.table import Table

from epd.cluster.process import keep_freed_memory
from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.select import decoder_kernels, fastest_dtype
from epd.layers.attention import Attention
from epd.layers.decoder import Decoder
from epd.layers.matrix import Matrix
from epd.layers.mlp import Mlp
from epd.layers.norm import RmsNorm
from epd.layers.ranks import Ranks
from epd.layers.rope import Rope
from epd.layers.stack import DecoderConfig, Layer
from epd.layers.weights import Weights
from epd.protocol.prompt import BLOCK_SIZE
from scripts.benchmarks.kernels import CONTEXT, CPU, PROMPT, seconds
from tests.support.quantized import FORMS, quantized

DENSE = "16 bits"
LAYERS, VOCABULARY = 28, 151_936
STREAMS = 16
BLOCKS = CONTEXT // BLOCK_SIZE + 1  # of each stream
ONE_STREAM_TARGETS = {"int4": 2.4, "fp8": 1.5}
PREFILL_TARGET = 0.85


@cache
def seeded(form, *shape):
    """All layers get the same values, and each packs its own copy."""
    if form != DENSE:
        weight, _ = quantized(form, *shape)
        return replace(weight, scales=weight.scales.float()) if form == "fp8-block" else weight
    bound = (3 / shape[-1]) ** 0.5
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-bound, bound).add_(len(shape) == 1)


@dataclass(frozen=True)
class SeededWeights(Weights):
    form: str = DENSE

    def read(self, name, *shape):
        return seeded(DENSE, *shape)

    def matrix(self, name, outputs, inputs, bias=False):
        return Matrix.of(seeded(self.form, outputs, inputs))


def runner_of(form, layers):
    """With fewer layers the vocabulary shrinks too, so that the head keeps its share of a step."""
    norm = RmsNorm(1e-6)
    attention = Attention(heads=16, kv_heads=8, head_dim=128, rope=Rope(128, 5e6), qk_norm=norm)
    layer = Layer(attention, Mlp(6144), norm)
    config = DecoderConfig(
        vocab_size=VOCABULARY * layers // LAYERS,
        width=2048,
        context=PROMPT,
        layers=(layer,) * layers,
        norm=norm,
        tied_embeddings=True,
    )
    kernels = decoder_kernels(CPU, getattr(torch, fastest_dtype(CPU)))
    runner = Runner(
        Decoder(config, SeededWeights("", {}, form=form), kernels, Ranks()), STREAMS * BLOCKS
    )
    runner.memory.zero_()
    return runner


def decode(runner, rows):
    slices = (SequenceSlice(CONTEXT, 1, range(BLOCKS * i, BLOCKS * (i + 1))) for i in range(rows))
    step = StepInput(runner.in_every_group(*slices), range(rows), [], range(rows))
    return seconds(partial(runner.forward, step, None))


def prefill(runner):
    slices = runner.in_every_group(SequenceSlice(0, PROMPT, range(PROMPT // BLOCK_SIZE)))
    return seconds(
        partial(runner.forward, StepInput(slices, range(PROMPT), [], [PROMPT - 1]), None)
    )


def in_turns(runners, work, rounds):
    """Each form's median seconds and speed-up. They take turns, since a shared machine drifts."""
    times = [{form: work(runner) for form, runner in runners.items()} for _ in range(rounds)]
    for form in runners:
        speed_up = statistics.median(each[DENSE] / each[form] for each in times)
        yield form, statistics.median(each[form] for each in times), speed_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument(
        "--forms", choices=FORMS, nargs="+", default=["fp8-block", "int4-group", "int4-group-zeros"]
    )
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    runners = {form: runner_of(form, arguments.layers) for form in [DENSE, *arguments.forms]}
    measures = {  # what to time, how often in a round, and the targets
        "one stream": (partial(decode, rows=1), 8, ONE_STREAM_TARGETS),
        f"{STREAMS} streams": (partial(decode, rows=STREAMS), 2, {}),
        f"prefill of {PROMPT}": (prefill, 1, dict.fromkeys(ONE_STREAM_TARGETS, PREFILL_TARGET)),
    }
    table = Table("measure", "weights", "ms a step", f"against {DENSE}", "target")
    for name, (work, repeats, targets) in measures.items():
        for form, took, speed_up in in_turns(runners, work, repeats * arguments.rounds):
            target = targets.get(form.partition("-")[0])
            figures = f"{took * 1e3:.1f}", f"{speed_up:.2f}x", f"≥ {target}x" if target else ""
            table.add_row(name, form, *figures)
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
