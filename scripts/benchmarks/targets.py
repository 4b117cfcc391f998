"""The headline figures beside their targets: 1E1P1D over HTTP with default settings.

The servers take turns on the same cores with the same requests, and the waiting ones are suspended.
"""

import argparse
import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

from rich.console import Console
from rich.table import Table

from epd.config import DEFAULT_MODEL
from scripts.benchmarks import measures, tuning
from scripts.benchmarks.chat import questions
from scripts.benchmarks.contestants import epd, llama_cpp

_START_SECONDS = 10
_UNEQUAL = 0.05  # the servers' counts of a page's tokens may differ by this share


@dataclass(frozen=True)
class Row:
    workload: str
    ours: str
    theirs: str
    against: str
    speed_up: str
    target: str
    is_met: bool | None  # None if the target does not apply


class Race:
    """Each row is a method. Rows share their epd servers, since a start takes long."""

    def __init__(self, stack, tokens):
        self._stack = stack
        self._sized = {"tokens": tokens} if tokens else {}
        self._servers = {}

    async def page(self, rounds):
        return await self._pages(rounds, "one page, end to end", 1, 3)

    async def pages(self, rounds):
        return await self._pages(rounds, "four pages at once", 4, 2.5)

    async def chat(self, rounds):
        return await self._chat(rounds, "one stream of chat, greedy", "16-bit", 1.5)

    async def streams(self, rounds):
        measure, setup = partial(measures.streams_rate, **self._sized), await tuning.for_streams()
        pairs = await self._against_llama(rounds, measure, setup)
        return _row(f"{measures.STREAMS} streams", pairs, "tokens/s", f"llama.cpp {setup}", 2.5)

    async def int8(self, rounds):
        return await self._chat(rounds, "one stream at int8", "int8", 1.7)

    async def int4(self, rounds):
        return await self._chat(rounds, "one stream at int4", "int4", 1.7)

    async def tile(self, rounds):
        servers = await self._epd("int8"), await self._epd("16-bit")
        pairs = await _in_turns(rounds, measures.tile_seconds, *servers)
        has_vnni = any("vnni" in flag for flag in tuning.cpu_info()[1])
        return _row("a tile at int8", pairs, "s", "our 16 bits", 1.5 if has_vnni else None)

    async def gap(self, rounds):
        setup = await tuning.for_photographs()
        pairs = await self._against_llama(rounds, measures.longest_gap, setup)
        return _row("longest ITL while a photograph arrives", pairs, "s", f"llama.cpp {setup}", 30)

    async def turn(self, rounds):
        measure, setup = partial(measures.next_turn, **self._sized), await tuning.for_streams()
        pairs = await self._against_llama(rounds, measure, setup)
        return _row("TTFT of a chat's next turn", pairs, "s", f"llama.cpp {setup}", None)

    async def reuse(self, rounds):
        measure, pairs = partial(measures.next_turn, **self._sized), []
        async with (await self._epd("16-bit")).turn() as server:
            for seed in range(rounds, 2 * rounds):  # other questions than the row above
                pairs.append([await measure(server, seed, knows_answer=k) for k in (True, False)])
        return _row("TTFT of a chat's next turn", pairs, "s", "ours, computing the answer", None)

    async def start(self, rounds):
        await self._epd("16-bit")  # so that the kernels are built, and the files are cached
        times = []
        for _ in range(rounds):
            with epd("16-bit") as server:
                times.append(server.start_seconds)
        seconds, target = median(times), f"{_START_SECONDS} s"
        return Row(
            "a warm start", f"{seconds:.1f} s", "", "", "", target, seconds <= _START_SECONDS
        )

    async def _pages(self, rounds, workload, count, target):
        measure = partial(measures.read_pages, pages=count, **self._sized)
        pairs = await self._against_llama(rounds, measure, setup := await tuning.for_pages())
        for (_, *ours), (_, *theirs) in pairs:
            print(f"  Tokens read and written: epd {ours}, llama.cpp {theirs}.")
        if any(abs(a[i] / b[i] - 1) > _UNEQUAL for a, b in pairs for i in (1, 2)):
            workload += " (UNEQUAL WORK)"
        seconds = [(ours[0], theirs[0]) for ours, theirs in pairs]
        return _row(workload, seconds, "s", f"llama.cpp {setup}", target)

    async def _chat(self, rounds, workload, precision, target):
        measure, setup = (
            partial(measures.chat_rate, **self._sized),
            await tuning.for_chat(precision),
        )
        pairs = await self._against_llama(rounds, measure, setup, precision)
        return _row(workload, pairs, "tokens/s", f"llama.cpp {setup}", target)

    async def _against_llama(self, rounds, measure, setup, precision="16-bit"):
        ours = await self._epd(precision, setup.model)
        with llama_cpp(setup) as theirs:
            async with theirs.turn():
                await _warm_decoder(theirs)  # it has run its tower as it started
            return await _in_turns(rounds, measure, ours, theirs)

    async def _epd(self, precision, model=DEFAULT_MODEL):
        if (precision, model) not in self._servers:
            server = self._stack.enter_context(epd(precision, model=model))
            async with server.turn():
                await _warm_decoder(server)
                measures.whole(await server.send(measures.low_detail(measures.photo("warm-up"))))
            self._servers[precision, model] = server
        return self._servers[precision, model]


ROWS = "page", "pages", "chat", "streams", "int8", "int4", "tile", "gap", "turn", "reuse", "start"


async def _in_turns(rounds, measure, *servers):
    """For each round, a figure from each server. They take turns at going first."""
    pairs = []
    for seed in range(rounds):
        figures = {}
        for server in servers[:: -1 if seed % 2 else 1]:
            async with server.turn():
                figures[server] = await measure(server, seed)
        pairs.append([figures[server] for server in servers])
    return pairs


async def _warm_decoder(server):
    measures.whole(*await server.send_all(questions(4, 4, 0)))


def _row(workload, pairs, unit, against, target):
    """`pairs` has our figure and theirs for each round. The speed-up is the median ratio."""
    ours, theirs = (f"{median(each):.3g} {unit}" for each in zip(*pairs, strict=True))
    ratios = sorted(b / a if unit == "s" else a / b for a, b in pairs)
    speed_up = f"{median(ratios):.2f}x"
    if len(ratios) > 1:
        speed_up += f" ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    if target is None:
        return Row(workload, ours, theirs, against, speed_up, "none here", None)
    return Row(workload, ours, theirs, against, speed_up, f"{target}x", median(ratios) >= target)


def _show(rows):
    heads = "workload", "epd", "peer", "the peer is", "speed-up", "target", "met"
    table = Table(*heads, title=tuning.cpu_info()[0])
    for row in rows:
        met = {True: "yes", False: "NO", None: ""}[row.is_met]
        table.add_row(
            row.workload, row.ours, row.theirs, row.against, row.speed_up, row.target, met
        )
    Console(width=170).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=ROWS)
    parser.add_argument("--rounds", type=int, default=3, help="for each row but the pages'")
    parser.add_argument("--page-rounds", type=int, default=1)
    parser.add_argument("--tokens", type=int, help="cut answers short, to try the benchmark out")
    parser.add_argument("--retune", action="store_true", help="repeat llama.cpp's trials")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.page_rounds) < 1:
        parser.error("a row needs at least one round")
    if arguments.retune:
        tuning.TRIALS.unlink(missing_ok=True)
    rows = []
    with ExitStack() as stack:
        stack.callback(_show, rows)  # also if a later row fails
        race = Race(stack, arguments.tokens)
        for name in dict.fromkeys(arguments.rows):
            rounds = arguments.page_rounds if name.startswith("page") else arguments.rounds
            start = time.monotonic()
            rows.append(row := asyncio.run(getattr(race, name)(rounds)))
            took = f"measured in {time.monotonic() - start:.0f} s"
            print(f"{row.workload}: {row.ours}", row.speed_up, f"({took})", flush=True)


if __name__ == "__main__":
    main()
