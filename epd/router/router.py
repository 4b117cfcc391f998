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
from epd.router.attempt import Attempt, Request
from epd.router.encoding import Encoding
from epd.router.fleet import STAGE_NAMES, Fleet
from epd.router.members import Member
from epd.router.pixels import PixelSource, Supplier
from epd.router.retry import RetryPolicy
from epd.router.traces import Traces

_STAGES_NEEDED = {"context_only": "P", "generation_only": "D", "context_and_generation": "PD"}


class Router:
    def __init__(self, planner: Planner, pixels: PixelSource, context: int, config: Config) -> None:
        """Add workers to `fleet`, and `close` when done."""
        self.planner = planner
        self.pixels = pixels
        self.context = context  # tokens a request, prompt and answer together
        self.traces = Traces()
        self.fleet = Fleet(self.traces, config)
        self.preemptions = 0
        self._config = config

    def close(self) -> None:
        self.fleet.close()

    async def accept(self, request_id: str, query: Query) -> Request:
        """Plan a request, or refuse it. Nothing is held yet."""
        arrival = time.time()
        plan = await self.planner.plan(query, self.context)
        trace = self.traces.begin(request_id, arrival, plan.prompt)
        self.traces.record_preprocess(request_id, arrival)
        return Request(request_id, query, plan, arrival, trace)

    async def encode(self, request: Request) -> DisaggregatedParams:
        """Only the first stage. The handles stay open for `handle_seconds`."""
        with self._journey(request, movable=False) as journey:
            return await journey.encode_only()

    def decline(self, params: DisaggregatedParams) -> None:
        """Release handles that will not be used, whoever made them."""
        for member in self.fleet.ready()[:1]:
            member.worker.send(Decline(params))

    async def stream(self, request: Request) -> AsyncGenerator[Delta, None]:
        """The answer. Closing the generator stops the work and releases all that it held.

        Whatever interrupts an attempt, the next resumes it through prefill. Choices that have
        parted by then resume one after another.
        """
        self._check(request)
        sampling, retry = request.query.sampling, RetryPolicy()
        answers = [Answer(i, self.planner.tokenizer, sampling) for i in range(sampling.n)]
        while going := [answer for answer in answers if not answer.finished]:
            job = self._job(request, going)
            with self._journey(request, not job.pinned, retry.shunned) as journey:
                attempt, deltas = journey.attempt, journey.run(job, answers)
                try:
                    async with AsyncExitStack() as solitude, aclosing(deltas):
                        if alone := retry.suspected:
                            await solitude.enter_async_context(self.fleet.alone(attempt))
                        async for delta in deltas:
                            retry.note_token()
                            if alone and not (alone := retry.suspected):
                                await solitude.aclose()
                            yield delta
                except Interrupted as error:
                    request.interrupted = True
                    self.preemptions += isinstance(error, Preempted)
                    retry.note(error, attempt)
                    request.trace.note_setback("interrupted", error)

    def _check(self, request: Request) -> None:
        plan, stages = request.plan, self.fleet.stages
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

    def _check_first_tokens(self, request: Request) -> None:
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

    def _job(self, request: Request, going: list[Answer]) -> Job:
        plan, first = request.plan, going[0]
        choices = (first.index,) if first.tokens else tuple(answer.index for answer in going)
        # What a program handed over can be pulled only once.
        pinned = plan.params.request_type == "generation_only" or bool(plan.params.ec_items)
        rank = request.query.priority, request.arrival
        return Job(plan.prompt, plan.sampling, rank, choices, tuple(first.tokens), pinned)

    @contextmanager
    def _journey(
        self, request: Request, movable: bool, shunned: Collection[Member] = ()
    ) -> Iterator[Attempt]:
        with (
            self.fleet.attempt(request.id, movable, shunned) as attempt,
            closing(Supplier(self.pixels, attempt.id)) as supplier,
        ):
            record = partial(self.traces.record_preprocess, request.id)
            encoding = Encoding(attempt, request.plan.media, supplier, record)
            yield Attempt(request, attempt, self.fleet, encoding, self._config.handle_seconds)
