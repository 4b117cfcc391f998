"""Output tokens a second with and without speculation, as one `1EPD` worker over HTTP."""

import argparse
import asyncio
import json
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from epd.bench.summary import summarise
from epd.bench.workloads import Workload, make_requests
from epd.config import DEFAULT_MODEL
from scripts.benchmarks import tuning
from scripts.benchmarks.chat import questions
from scripts.benchmarks.contestants import epd, epd_without_drafts
from tests.support.endpoint import Endpoint
from tests.support.real import GRANITE_DOCLING
from tests.support.scrape import Scrape

_TOKENS = 128
_SHORT_TEXT = {"type": "string", "maxLength": 60}
_FIELDS = {
    "topic": _SHORT_TEXT,
    "short_answer": _SHORT_TEXT,
    "difficulty_level": {"enum": ["beginner", "intermediate", "advanced"]},
    "estimated_reading_minutes": {"type": "integer", "minimum": 1, "maximum": 60},
    "requires_expert_review": {"type": "boolean"},
    "related_keywords": {"type": "array", "items": _SHORT_TEXT, "maxItems": 3},
}
_SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


def _with(request, **fields):
    return replace(request, body=json.dumps(json.loads(request.body) | fields).encode())


def _chat(streams, seed):
    return questions(streams, _TOKENS, seed)


def _json(streams, seed):
    fields = {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False}
    return [_with(each, **fields) for each in questions(streams, 2 * _TOKENS, seed)]


def _page(streams, seed):
    """Every stream reads one page, which stays cached, so that only decode is timed."""
    return make_requests(Workload.from_flags(workload="pages", max_tokens=_TOKENS), 1, 0) * streams


_WORKLOADS = {"chat": _chat, "json": _json, "page": _page}


async def _rate(server, workload, streams, temperature, seed):
    requests = [
        _with(each, temperature=temperature, seed=seed * streams + number)
        for number, each in enumerate(workload(streams, seed))
    ]
    async with server.turn():
        summary = summarise(await server.send_all(requests))
    if summary.failed:
        raise RuntimeError(next(iter(summary.errors)))
    return summary.output_tokens_per_second


async def _metrics(server):
    """Drafted tokens, accepted tokens, and the draft model's bytes."""
    async with server.turn():
        scrape = Scrape(Endpoint(server.url))
    names = "num_draft_tokens_total", "num_accepted_tokens_total", "draft_model_bytes"
    return [scrape(f"spec_decode_{name}") for name in names]


async def _compare(drafting, plain, workload, loads, rounds):
    for server in (drafting, plain):
        await _rate(server, workload, 1, 0, 999)
    for load, (streams, temperature) in enumerate(loads):
        before, pairs = await _metrics(drafting), []
        for seed in range(load * rounds, (load + 1) * rounds):
            order = (drafting, plain)[:: -1 if seed % 2 else 1]
            rates = {s: await _rate(s, workload, streams, temperature, seed) for s in order}
            pairs.append((rates[drafting], rates[plain]))
        after = await _metrics(drafting)
        drafted, accepted, _ = (new - old for new, old in zip(after, before, strict=True))
        ratios = sorted(ours / theirs for ours, theirs in pairs)
        print(
            f"{streams} streams at temperature {temperature}: "
            f"{median(pair[0] for pair in pairs):.0f} tokens/s, {median(ratios):.2f}x "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f}), {accepted:.0f} of {drafted:.0f} accepted",
            flush=True,
        )
    print(f"The draft model takes {after[2] / 2**20:.0f} MiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=_WORKLOADS, default="chat")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--precision", choices=["16-bit", "int8", "int4"], default="16-bit")
    parser.add_argument("--model", help="by default granite-docling for a page, or else SmolVLM2")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    model = given.model or (GRANITE_DOCLING if given.workload == "page" else DEFAULT_MODEL)
    loads = [(streams, each) for streams in given.streams for each in given.temperatures]
    print(tuning.cpu_info()[0])
    with ExitStack() as stack:
        servers = [
            stack.enter_context(start(given.precision, topology="1EPD", model=model))
            for start in (epd, epd_without_drafts)
        ]
        asyncio.run(_compare(*servers, _WORKLOADS[given.workload], loads, given.rounds))


if __name__ == "__main__":
    main()
