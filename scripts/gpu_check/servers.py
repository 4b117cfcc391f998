"""What needs more than the bare packages, and so runs in a process of its own.

python -m gpu_check.servers actors|vllm WORKLOAD_PICKLE RESULT_JSON
"""

import json
import logging
import pickle
import sys
import time
from pathlib import Path

from gpu_check.stages import SHARES


def actors(work):
    """The whole product: a gateway, and a Ray actor for each stage."""
    from PIL import Image

    import epd

    def given(ask):
        images = [Image.fromarray(pixels[0]) for pixels in ask.pixels.values()]
        return {"prompt_token_ids": ask.prompt.token_ids, "images": images}

    def generate(asks):
        tokens = asks[0].sampling.max_tokens
        greedy = epd.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return [r.token_ids for r in llm.generate(list(map(given, asks)), greedy, progress=False)]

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
    ) as llm:
        tokens = [generate([ask])[0] for ask in work.questions()]
        return {"tokens": tokens, "speed": _speed(work, generate, scale.streams)}


def vllm(work):
    import vllm

    def generate(asks):
        tokens = asks[0].sampling.max_tokens
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": list(ask.prompt.token_ids)} for ask in asks]
        llm.generate(prompts, greedy, use_tqdm=False)

    llm = vllm.LLM(
        str(work.folder),
        max_model_len=2 * work.scale.step_tokens,
        max_num_seqs=work.scale.streams,
        limit_mm_per_prompt={"image": 0, "video": 0},
        gpu_memory_utilization=0.8,
    )
    return {
        "single": _speed(work, generate, 1),
        "speed": _speed(work, generate, work.scale.streams),
    }


def _speed(work, generate, streams):
    generate(work.streams(streams, seed=2000))
    asks, start = work.streams(streams, seed=1000), time.perf_counter()
    generate(asks)
    return streams * work.scale.stream_answer / (time.perf_counter() - start)


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    result = {"actors": actors, "vllm": vllm}[name](pickle.loads(Path(source).read_bytes()))
    Path(target).write_text(json.dumps(result))
