"""Own a request's stream, over however many attempts it takes."""

import time
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import AsyncExitStack, aclosing, closing, contextmanager
from functools import partial

from epd.config import Config
from epd.errors import HandoverError, Interrupted, MissingItem, Preempted
from epd.frontend.answer import Answer, Delta
from epd.frontend.planner import Planner
from epd.frontend.query import Query
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.messages import Decline, Job
from epd.router.attempt import AcceptedRequest, Attempt
from epd.router.encoding import Encoding
from epd.router.pixels import PixelSource, PixelSupplier
from epd.router.registry import STAGE_NAMES, WorkerRegistry
from epd.router.replicas import Replica
from epd.router.retry import RetryPolicy
from epd.router.traces import Traces

_STAGES_NEEDED = {"context_only": "P", "generation_only": "D", "context_and_generation": "PD"}


class Router:
    def __init__(self, planner: Planner, pixels: PixelSource, context: int, config: Config) -> None:
        """Add workers to `registry`, and `close` when done."""
        self.planner = planner
        self.pixels = pixels
        self.context = context  # tokens a request, prompt and answer together
        self.traces = Traces()
        self.registry = WorkerRegistry(self.traces, config)
        self.preemptions = 0
        self._config = config

    def close(self) -> None:
        self.registry.close()

    async def accept(self, request_id: str, query: Query) -> AcceptedRequest:
        """Plan a request, or refuse it. Nothing is held yet."""
        arrival = time.time()
        plan = await self.planner.plan(query, self.context)
        trace = self.traces.begin(request_id, arrival, plan.prompt)
        self.traces.record_preprocess(request_id, arrival)
        return AcceptedRequest(request_id, query, plan, arrival, trace)

    async def encode(self, request: AcceptedRequest) -> DisaggregatedParams:
        """Only the first stage. The handles stay open for `handle_seconds`."""
        with self._attempt(request, movable=False) as attempt:
            return await attempt.encode_only()

    def decline(self, params: DisaggregatedParams) -> None:
        """Release handles that will not be used, whoever made them."""
        for replica in self.registry.ready()[:1]:
            replica.worker.send(Decline(params))

    async def stream(self, request: AcceptedRequest) -> AsyncGenerator[Delta, None]:
        """The answer. Closing the generator stops the work and releases all that it held.

        Whatever interrupts an attempt, the next resumes it through prefill. Choices that have
        parted by then resume one after another.
        """
        self._check(request)
        sampling, retry = request.query.sampling, RetryPolicy()
        answers = [Answer(i, self.planner.tokenizer, sampling) for i in range(sampling.n)]
        while going := [answer for answer in answers if not answer.finished]:
            job = self._job(request, going)
            with self._attempt(request, not job.pinned, retry.avoided) as attempt:
                channel, deltas = attempt.channel, attempt.run(job, answers)
                try:
                    async with AsyncExitStack() as isolation, aclosing(deltas):
                        if alone := retry.suspected:
                            await isolation.enter_async_context(self.registry.alone(channel))
                        async for delta in deltas:
                            retry.note_token()
                            if alone and not (alone := retry.suspected):
                                await isolation.aclose()
                            yield delta
                except Interrupted as error:
                    request.interrupted = True
                    self.preemptions += isinstance(error, Preempted)
                    retry.note(error, channel)
                    request.trace.note_error("interrupted", error)

    def _check(self, request: AcceptedRequest) -> None:
        plan, stages = request.plan, self.registry.stages
        kind = plan.params.request_type
        if absent := [stage for stage in _STAGES_NEEDED[kind] if stage not in stages]:
            able = [name for name, needs in _STAGES_NEEDED.items() if stages >= set(needs)]
            raise HandoverError(
                f"{kind} needs a {STAGE_NAMES[absent[0]]} worker, which {self._config.topology} "
                f"lacks. {f'Use request_type={able[0]!r}.' if able else 'Use MultimodalEncoder.'}"
            )
        if kind == "generation_only":
            self._check_first_tokens(request)
        elif "E" not in stages and not plan.params.ec_items.keys() >= set(plan.prompt.hashes):
            foreign = plan.params.ec_items.keys() - set(plan.prompt.hashes)
            if not foreign:  # otherwise they may be another model's, which prefill will say
                raise MissingItem(
                    f"ec_items lacks an item of the prompt, and {self._config.topology} has no "
                    "encoder to make it. Use a topology with one, such as 1E1P or 1EP."
                )

    def _check_first_tokens(self, request: AcceptedRequest) -> None:
        params, sampling = request.plan.params, request.query.sampling
        if not params.first_gen_tokens:
            raise HandoverError("generation_only needs the kv_handle and first token of a prefill.")
        if len(params.first_gen_tokens) != sampling.n:
            raise HandoverError(
                f"n is {sampling.n}, but was {len(params.first_gen_tokens)} for prefill."
            )
        if sampling.logprobs is not None and len(params.first_gen_log_probs) != sampling.n:
            raise HandoverError("logprobs are wanted, but prefill was not asked for them.")
        self.planner.defaults.check_tokens(params.first_gen_tokens, "first_gen_tokens")

    def _job(self, request: AcceptedRequest, going: list[Answer]) -> Job:
        plan, first = request.plan, going[0]
        choices = (first.index,) if first.tokens else tuple(answer.index for answer in going)
        # What a program handed over can be pulled only once.
        pinned = plan.params.request_type == "generation_only" or bool(plan.params.ec_items)
        rank = request.query.priority, request.arrival
        return Job(plan.prompt, plan.sampling, rank, choices, tuple(first.tokens), pinned)

    @contextmanager
    def _attempt(
        self, request: AcceptedRequest, movable: bool, avoided: Collection[Replica] = ()
    ) -> Iterator[Attempt]:
        with (
            self.registry.open_channel(request.id, movable, avoided) as channel,
            closing(PixelSupplier(self.pixels, channel.id)) as supplier,
        ):
            record = partial(self.traces.record_preprocess, request.id)
            encoding = Encoding(channel, request.plan.media, supplier, record)
            yield Attempt(request, channel, self.registry, encoding, self._config.handle_seconds)
