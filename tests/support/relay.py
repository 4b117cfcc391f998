"""Requests carried through a topology's pipelines by one thread, with no gateway and no Ray."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from epd.models.mrope import mrope_positions
from epd.protocol.handles import InlineHandle
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.messages import (
    Consumer,
    Encode,
    Encoded,
    Failed,
    Generate,
    Job,
    NeedPixels,
    PartLayout,
    Prefilled,
    Release,
    SupplyPixels,
    Token,
)
from epd.protocol.prompt import Prompt, parts_of
from epd.protocol.sampling import Sampling
from epd.worker.assembly import assemble


@dataclass(eq=False)
class Ask:
    """A request to a model with MRoPE, and what came of it."""

    prompt: Prompt
    sampling: Sampling | None  # None to encode it only
    pixels: dict[str, np.ndarray] = field(default_factory=dict)  # each item's one part
    tokens: list[Token] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of the tokens
    error: BaseException | None = None

    @property
    def token_ids(self):
        return [token.token for token in self.tokens]


class Relay:
    def __init__(self, family, config, contexts):
        """`contexts` may be lazy, so that each is made when those before it have loaded."""
        loaded = {context.role: assemble(family, config, context) for context in contexts}
        self.pipelines = [pipeline for pipeline, _ in loaded.values()]
        self.capacities = {role: capacity for role, (_, capacity) in loaded.items()}
        self.stages = {stage: loaded[role][0] for role in loaded for stage in role}
        self._open = {}
        self._count = 0

    def run(self, asks):
        """All at once, and to the end."""
        for ask in asks:
            self.start(ask)
        while self.step() or self._open:
            pass
        return asks

    def start(self, ask):
        self._count += 1
        name, items = f"r{self._count}", ask.prompt.items
        self._open[name] = ask, Job(ask.prompt, ask.sampling, (0, self._count))
        if items:
            self.stages["E"].handle(Encode(name, parts_of(items), self._consumer("E", "P")))
        if ask.sampling and (not items or self._consumer("E", "P")):
            self._prefill(name, frozenset(ask.prompt.hashes))

    def step(self):
        """Each pipeline takes one turn, as its worker would. Returns whether any computed."""
        computed = False
        for pipeline in self.pipelines:
            pipeline.poll()
            self._settle(pipeline)
            computed |= pipeline.step(nullcontext)
            self._settle(pipeline)
        return computed

    def close(self):
        for pipeline in self.pipelines:
            pipeline.close()

    def _consumer(self, producer, consumer):
        apart = self.stages[producer] is not self.stages[consumer]
        return Consumer(self.stages[consumer].transfers.transports) if apart else None

    def _prefill(self, name, coming=frozenset()):
        (ask, job), consumer = self._open[name], self._consumer("P", "D")
        ids, delta = mrope_positions(ask.prompt) if ask.prompt.items else (None, None)
        params = DisaggregatedParams(
            request_type="context_only" if consumer else "context_and_generation",
            mrope_position_ids=ids,
            mrope_position_deltas=delta,
        )
        self.stages["P"].handle(Generate(name, job, params, consumer, coming))

    def _settle(self, pipeline):
        while events := pipeline.settle():
            for event in events:
                if event.request_id in self._open:
                    self._hear(event, event.request_id, *self._open[event.request_id])

    def _hear(self, event, name, ask, job):
        match event:
            case NeedPixels(mm_hash=mm_hash):
                pixels = ask.pixels[mm_hash]
                layout, handle = PartLayout(0, pixels.shape, None), InlineHandle(pixels.tobytes())
                self.stages["E"].handle(SupplyPixels(name, mm_hash, (layout,), handle, {}))
            case Encoded(last=True) if not ask.sampling:
                self._end(name)
            case Encoded() if ask.sampling and self._consumer("E", "P"):
                self.stages["P"].handle(event)
            case Encoded(last=True):
                self._prefill(name)
            case Prefilled(tokens=[token], handover=handover):
                if handover and not token.finish:
                    self.stages["D"].handle(Generate(name, job, handover))
                self._hear(token, name, ask, job)
            case Token():
                ask.tokens.append(event)
                ask.times.append(time.perf_counter())
                if event.finish:
                    self._end(name)
            case Failed():
                ask.error = event.error
                self._end(name)

    def _end(self, name):
        del self._open[name]
        for pipeline in self.pipelines:
            pipeline.handle(Release(name))
