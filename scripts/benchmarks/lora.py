"""Sixteen streams over four rank-16 adapters, against the base model. See scripts/benchmark."""

import argparse
import asyncio
import json
import statistics
import tempfile
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from epd.bench.client import connect
from epd.bench.summary import summarise
from epd.bench.workloads import Workload, make_requests
from epd.config import DEFAULT_MODEL
from epd.models.hub import open_model
from epd.protocol.lora import DECODER_PREFIX
from tests.support.endpoint import at_once
from tests.support.process import serve

STREAMS, ADAPTERS, RANK = 16, 4, 16


def write_adapter(family, folder, seed):
    """Seeded values on every linear layer of the decoder. Speed does not depend on the values."""
    draw, tensors = np.random.default_rng(seed), {}
    for name, shape in family.checkpoint.shapes().items():
        if family.rename(name).startswith(DECODER_PREFIX) and name.endswith("_proj.weight"):
            for half, own in {"A": (RANK, shape[1]), "B": (shape[0], RANK)}.items():
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{half}.weight"
                tensors[key] = draw.normal(0, 0.02, own).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


async def tokens_per_second(url, models, tokens, seed):
    """The streams take `models` in turn."""
    requests = make_requests(Workload(name="text", max_tokens=tokens), STREAMS, seed)
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url, model=name)) for name in models]
        sends = (clients[n % len(clients)].send(request) for n, request in enumerate(requests))
        results = await asyncio.gather(*sends)
    if failed := [r for r in results if r.error or r.output_tokens != tokens]:
        raise RuntimeError(failed[0].error or f"only {failed[0].output_tokens} tokens came")
    return summarise(results).output_tokens_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--topology", default="1E1P1D")
    arguments = parser.parse_args()
    family, names = open_model(DEFAULT_MODEL), [f"a{n}" for n in range(ADAPTERS)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        modules = [f"{a}={write_adapter(family, folder / a, n)}" for n, a in enumerate(names)]
        flags = "--enable-lora", "--max-loras", ADAPTERS, "--lora-modules", *modules
        servers = [serve("--topology", arguments.topology, *own) for own in ((), flags)]
        plain, adapted = at_once(stack.enter_context, servers)
        contestants = {
            "the base, without --enable-lora": (plain.url, [plain.model]),
            "the base, with --enable-lora": (adapted.url, [adapted.model]),
            f"{ADAPTERS} adapters (target: 75%)": (adapted.url, names),
        }
        rates = {name: [] for name in contestants}
        for seed in range(1 + arguments.rounds):  # the first round warms up, and is not counted
            for name, where in contestants.items():
                tokens = arguments.tokens if seed else 2
                rates[name].append(asyncio.run(tokens_per_second(*where, tokens, seed)))
            print(f"round {seed}:", *(f"{own[-1]:6.0f}" for own in rates.values()), flush=True)
        medians = {name: statistics.median(own[1:]) for name, own in rates.items()}
        for name, rate in medians.items():
            share = rate / next(iter(medians.values()))
            print(f"{STREAMS} streams, {name:32} {rate:6.0f} tokens/s {share:5.0%}", flush=True)


if __name__ == "__main__":
    main()
