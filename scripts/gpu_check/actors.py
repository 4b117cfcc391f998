"""The whole product: a gateway, and a Ray actor for each stage."""

import logging
import time

from PIL import Image

import epd
from epd.config_speculation import NO_DRAFTS
from gpu_check.stages import SHARES, STREAM_SEEDS
from gpu_check.workload import workload


def actors(options, report):
    work, found = workload(options), report.kept_by("unsplit")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("epd").setLevel(logging.INFO)
    scale, on_gpu = work.scale, work.device.type == "cuda"
    with epd.LLM(
        work.folder,
        topology="1E1P1D",
        roles={role: {"num_gpus": share * on_gpu} for role, share in SHARES.items()},
        dtype=str(work.dtype).removeprefix("torch."),
        transport="nixl",
        max_num_seqs=scale.streams,
        max_num_batched_tokens=scale.step_tokens,
        **NO_DRAFTS,
    ) as llm:
        tokens = [_greedy(llm, [ask])[0] for ask in work.questions()]
        report.check("Ray's actors give the unsplit tokens", tokens == found.tokens)
        for seed in STREAM_SEEDS[:2]:  # the first round warms up
            asks, start = work.streams(scale.streams, seed), time.perf_counter()
            speed = sum(map(len, _greedy(llm, asks))) / (time.perf_counter() - start)
        report.speed(f"{scale.streams} streams, greedy", speed)


def _greedy(llm, asks):
    prompts = [
        {
            "prompt_token_ids": ask.prompt.token_ids,
            "images": [Image.fromarray(pixels[0]) for pixels in ask.pixels.values()],
        }
        for ask in asks
    ]
    tokens = asks[0].sampling.max_tokens
    greedy = epd.SamplingParams(
        temperature=0, repetition_penalty=1, max_tokens=tokens, ignore_eos=True
    )
    return [result.token_ids for result in llm.generate(prompts, greedy, progress=False)]
