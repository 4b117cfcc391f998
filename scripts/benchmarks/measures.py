"""What `targets.py` and `tuning.py` time. Contestants that get the same seed get the same work."""

import asyncio
import json
from dataclasses import replace
from itertools import count

import httpx

from epd.bench.summary import summarise
from epd.bench.workloads import Workload, make_requests
from scripts.benchmarks.chat import questions

STREAMS = 16
PHOTO_TILES = 5


def whole(*results):
    """Raises unless all have as many tokens as were asked for. Returns the first."""
    for result in results:
        if result.error or result.output_tokens != result.max_tokens:
            raise RuntimeError(result.error or f"only {result.output_tokens} tokens came")
    return results[0]


def photo(seed):
    return make_requests(Workload(name="photo", max_tokens=1), 1, seed)[0]


def low_detail(request):
    return replace(request, body=request.body.replace(b'{"url"', b'{"detail": "low", "url"'))


async def read_pages(server, seed, pages, tokens=None):
    """The seconds until all are read, and the tokens read and written. `tokens` cuts each short."""
    workload = Workload.from_flags(workload="pages", max_tokens=tokens)
    summary = summarise(await server.send_all(make_requests(workload, pages, f"{pages} {seed}")))
    if summary.failed or (summary.unfinished_pages and not tokens):
        raise RuntimeError(next(iter(summary.errors), "A page's answer did not end."))
    return summary.seconds, summary.prompt_tokens, summary.output_tokens


async def chat_rate(server, seed, tokens=128, answers=4):
    """Decode's tokens a second, over answers that come one after another."""
    results = [whole(await server.send(each)) for each in questions(answers, tokens, seed)]
    return answers * (tokens - 1) / sum(each.end - each.token_times[0] for each in results)


async def streams_rate(server, seed, tokens=128):
    whole(*(results := await server.send_all(questions(STREAMS, tokens, seed))))
    return summarise(results).output_tokens_per_second


async def next_turn(server, seed, tokens=512, knows_answer=True):
    """The TTFT of a short question that follows a long answer.

    Without `knows_answer`, the server has seen the first question, but has no KV of the answer.
    """

    async def answer(body, count):
        # With `min_tokens` epd bars the end token, as llama.cpp does with `ignore_eos`.
        plain = body | {"max_tokens": count, "min_tokens": count, "stream": False}
        del plain["stream_options"]
        async with httpx.AsyncClient(timeout=300) as client:
            reply = await client.post(f"{server.url}/v1/chat/completions", json=plain)
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    [request] = questions(1, 2, seed)
    body = json.loads(request.body) | {"cache_salt": str(knows_answer)}
    text = await answer(body, tokens)
    if not knows_answer:
        await answer(body := body | {"cache_salt": "another"}, 2)
    body["messages"] += [
        {"role": "assistant", "content": text.strip()},
        {"role": "user", "content": "Thank you. Now say that again in one sentence."},
    ]
    result = whole(await server.send(replace(request, body=json.dumps(body).encode())))
    print(f"  {result.cached_tokens} of {result.prompt_tokens} prompt tokens were cached.")
    return result.first_token


async def longest_gap(server, seed):
    """Text streams one after another for as long as a photograph waits for its first token."""

    async def later(request):
        await asyncio.sleep(1)
        return await server.send(request)

    gaps, seeds = [], count(1000 * seed)
    photograph = asyncio.create_task(later(photo(f"gap {seed}")))
    while not photograph.done():
        gaps += whole(await server.send(*questions(1, 256, next(seeds)))).gaps
    whole(photograph.result())
    return max(gaps)


async def tile_seconds(server, seed):
    """The encoder's time for a tile, from the trace of a photograph. Only epd has traces."""
    result = whole(await server.send(photo(f"tile {seed}")))
    async with httpx.AsyncClient() as client:
        spans = (await client.get(f"{server.url}/cluster/requests/{result.id}")).json()["spans"]
    milliseconds = sum(s["end_ms"] - s["start_ms"] for s in spans if s["name"] == "encode")
    return milliseconds / 1000 / PHOTO_TILES
