"""epd over HTTP beside transformers, in one run on the same cores. See scripts/benchmark."""

import argparse
import io
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch
import transformers
from PIL import Image
from rich.console import Console
from rich.table import Table

from epd.config import DEFAULT_MODEL
from tests.support.endpoint import at_once
from tests.support.oracle import Oracle
from tests.support.pictures import ask, encode, photo
from tests.support.process import serve

TOKENS = 128
STREAMS = 16

_serial = count(1000)


def fresh_text():
    """All of one length, and different from the first block on, so that no cache helps."""
    return ask(f"Story {next(_serial)}: tell a long tale of a lighthouse keeper and the sea.")


def fresh_photo():
    """600 by 400 pixels, so 13 tiles. A comment in the file makes it new to every cache."""
    picture = Image.open(io.BytesIO(photo("coffee.png")))
    return encode(picture, "JPEG", quality=90, comment=str(next(_serial)))


class Epd:
    def __init__(self, server):
        self._http = server.http

    def arrivals(self, conversations, tokens):
        """When each step's token arrived, for the conversation that ended last."""
        return max(at_once(lambda m: self._stream(m, tokens), conversations), key=max)

    def _stream(self, messages, tokens):
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True}
        with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            times = [time.perf_counter() for line in lines if '"choices"' in line]
        if len(times) != tokens:
            raise RuntimeError(f"epd sent {len(times)} of {tokens} tokens")
        return times


class Transformers(transformers.generation.BaseStreamer):
    def __init__(self, model, dtype):
        self.dtype = dtype
        self._oracle = Oracle(model, getattr(torch, dtype))

    def arrivals(self, conversations, tokens):
        rows = [self._oracle.inputs(messages) for messages in conversations]
        self._times = []
        batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
        self._oracle.generate(batch, tokens, streamer=self)
        return self._times[1:]  # the first is the prompt

    def put(self, value):
        self._times.append(time.perf_counter())

    def end(self):
        pass


def one_stream(contestant, trial):
    times = contestant.arrivals([fresh_text()], 16 if trial else TOKENS)
    return [(len(times) - 1) / (times[-1] - times[0])]


def many_streams(contestant, trial):
    conversations, start = [fresh_text() for _ in range(STREAMS)], time.perf_counter()
    times = contestant.arrivals(conversations, 16 if trial else TOKENS)
    return [STREAMS * len(times) / (times[-1] - start)]


def two_questions(contestant, trial):
    picture, seconds = fresh_photo(), []
    for question in ("What is in this picture?", "What colour is the cup?"):
        messages = ask(picture, question, detail="low" if trial else None)
        start = time.perf_counter()
        seconds.append(contestant.arrivals([messages], 1)[0] - start)
    return seconds


@dataclass(frozen=True)
class Workload:
    measure: Callable
    targets: dict[str, float]  # by row
    is_rate: bool


WORKLOADS = {
    "one": Workload(one_stream, {"one stream, decode tokens/s": 1.3}, True),
    "many": Workload(many_streams, {f"{STREAMS} streams, output tokens/s": 1.5}, True),
    "photo": Workload(
        two_questions, {"first token, tiled photograph, s": 1, "second question, s": 10}, False
    ),
}


def compare(workload, epd, peers, rounds):
    """A short trial warms everyone up and finds transformers' faster dtype. Then they alternate."""
    workload.measure(epd, trial=True)
    trials = {peer: workload.measure(peer, trial=True)[-1] for peer in peers * 2}
    peer = (max if workload.is_rate else min)(trials, key=trials.get)
    results = [[workload.measure(c, trial=False) for c in (peer, epd)] for _ in range(rounds)]
    for index, (row, target) in enumerate(workload.targets.items()):
        theirs, ours = (statistics.median(r[side][index] for r in results) for side in (0, 1))
        ratio = ours / theirs if workload.is_rate else theirs / ours
        yield row, f"{theirs:.4g} ({peer.dtype})", f"{ours:.4g}", f"{ratio:.2f}x", f"{target}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    arguments, serve_flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peers = [Transformers(DEFAULT_MODEL, dtype) for dtype in ("float32", "bfloat16")]
    table = Table("workload", "transformers", "epd", "speed-up", "target")
    with serve(*serve_flags) as server:
        for name in arguments.only:
            print(f"Measuring {name}...", flush=True)
            for row in compare(WORKLOADS[name], Epd(server), peers, arguments.rounds):
                table.add_row(*row)
    Console(width=100).print(table, f"Medians of {arguments.rounds} rounds.")


if __name__ == "__main__":
    main()
