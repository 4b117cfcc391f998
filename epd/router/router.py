"""Own a request's stream, over however many attempts it takes."""

import time
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from functools import partial

from epd.config import Config
from epd.errors import HandoverError, Interrupted, MissingItem, Preempted
from epd.frontend.answer import Answer, Delta
from epd.frontend.planner import Planner
from epd.frontend.query import Query
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.lora import tower_digest_of
from epd.protocol.messages import Decline, Job
from epd.router.adapters import AdapterRegistry
from epd.router.answer_reuse import AnswerReuse
from epd.router.attempt import AcceptedRequest, Attempt
from epd.router.encoding import Encoding
from epd.router.latencies import LatencyWatch
from epd.router.pixels import PixelSource, PixelSupplier
from epd.router.registry import STAGE_NAMES, WorkerRegistry
from epd.router.replicas import AttemptChannel, Replica
from epd.router.retry import RetryPolicy
from epd.router.traces import Traces

_TRIAL_TOKENS = 8  # a suspect whose workers survive so many tokens is acquitted
_STAGES_NEEDED = {"context_only": "P", "generation_only": "D", "context_and_generation": "PD"}


class Router:
    def __init__(
        self,
        planner: Planner,
        pixels: PixelSource,
        context: int,
        config: Config,
        gateway: str | None = None,
    ) -> None:
        """Add workers to `registry`, and `close` when done."""
        self.planner = planner
        self.pixels = pixels
        self.context = context  # tokens per request; lowered while a worker's KV pool is smaller
        self.traces = Traces()
        self.registry = WorkerRegistry(self.traces, config, gateway)
        self.adapters = AdapterRegistry(self.registry)
        self.reuse = AnswerReuse(self.registry)
        self.latencies = LatencyWatch(config.autoscaling)
        self.preemptions = 0
        self.text_only = planner.items.text_only
        self.config = config

    def close(self) -> None:
        self.registry.close()
        self.planner.close()

    async def accept(self, request_id: str, query: Query) -> AcceptedRequest:
        """Plan a request, or refuse it. Nothing is held yet."""
        arrival = time.time()
        if not query.lora and query.params and query.params.lora_digest:
            query = replace(query, lora=self.adapters.with_digest(query.params.lora_digest))
        plan = await self.planner.plan(query, self.context)
        trace = self.traces.begin(request_id, arrival, plan.prompt)
        self.traces.record_preprocess(request_id, arrival)
        return AcceptedRequest(request_id, query, plan, arrival, trace)

    async def encode(self, request: AcceptedRequest) -> DisaggregatedParams:
        """Run only the encode stage. The handles stay open for `handle_seconds`."""
        with self._attempt(request, movable=False) as attempt:
            return await attempt.encode_only()

    def decline(self, params: DisaggregatedParams) -> None:
        """Release handles that will not be used, whoever made them."""
        for replica in self.registry.ready()[:1]:
            replica.worker.send(Decline(params))

    async def stream(self, request: AcceptedRequest) -> AsyncGenerator[Delta, None]:
        """The answer. Closing the generator stops the work and releases all that it held.

        After an interruption, the next attempt prefills the prompt and the tokens so far. Choices
        that already have tokens resume one after another.
        """
        self._check(request)
        sampling, retry = request.query.sampling, RetryPolicy()
        answers = [
            Answer(i, self.planner.tokenizer, sampling, request.plan.text_options)
            for i in range(sampling.n)
        ]
        with self.latencies.watching(request.arrival) as note_token:
            while going := [answer for answer in answers if not answer.finished]:
                job = self._job(request, going)
                with self._attempt(request, not job.pinned, retry.avoided) as attempt:
                    channel, deltas = attempt.channel, attempt.run(job, answers)
                    if retry.suspected:
                        deltas = self._on_trial(channel, deltas, retry, len(job.choices))
                    try:
                        async with aclosing(deltas):
                            async for delta in deltas:
                                retry.note_token()
                                note_token(delta.index)
                                yield delta
                    except Interrupted as error:
                        request.interrupted = True
                        self.preemptions += isinstance(error, Preempted)
                        retry.note(error, channel)
                        request.trace.note_error("interrupted", error)

    async def _on_trial(
        self,
        channel: AttemptChannel,
        deltas: AsyncGenerator[Delta, None],
        retry: RetryPolicy,
        choices: int,
    ) -> AsyncGenerator[Delta, None]:
        """Begin a suspect's attempt in the quarantine.

        The trial's tokens are held back until it ends, or a client that does not read would keep
        every other request waiting.
        """
        held: list[Delta] = []
        failure: Exception | None = None
        async with aclosing(deltas):
            try:
                with self.registry.quarantine.trial(channel, retry.group_size):
                    while len(held) < _TRIAL_TOKENS * choices and (
                        delta := await anext(deltas, None)
                    ):
                        held.append(delta)
                retry.acquit()
            except Exception as error:
                failure = error
            for delta in held:
                yield delta
            if failure:
                raise failure
            async for delta in deltas:
                yield delta

    def _check(self, request: AcceptedRequest) -> None:
        plan, stages = request.plan, self.registry.stages
        kind = plan.params.request_type
        if absent := [stage for stage in _STAGES_NEEDED[kind] if stage not in stages]:
            able = [name for name, needs in _STAGES_NEEDED.items() if stages >= set(needs)]
            raise HandoverError(
                f"{kind} needs a {STAGE_NAMES[absent[0]]} worker, which {self.config.topology} "
                f"lacks. {f'Use request_type={able[0]!r}.' if able else 'Use MultimodalEncoder.'}"
            )
        if kind == "generation_only":
            self._check_first_tokens(request)
        elif "E" not in stages and not plan.params.ec_items.keys() >= set(plan.prompt.hashes):
            foreign = plan.params.ec_items.keys() - set(plan.prompt.hashes)
            if not foreign:  # foreign items may be another model's, which prefill reports
                raise MissingItem(
                    f"ec_items lacks an item of the prompt, and {self.config.topology} has no "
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
        # Tensors that a program handed over can be pulled only once, so there is no retry.
        pinned = plan.params.request_type == "generation_only" or bool(plan.params.ec_items)
        rank = request.query.priority, request.arrival
        return Job(plan.prompt, plan.sampling, rank, choices, tuple(first.tokens), pinned)

    @contextmanager
    def _attempt(
        self, request: AcceptedRequest, movable: bool, avoided: Collection[Replica] = ()
    ) -> Iterator[Attempt]:
        tokens = len(request.plan.prompt.token_ids) + request.plan.sampling.max_tokens
        with (
            self.adapters.using(request.query.lora),
            self.registry.open_channel(request.id, movable, tokens, avoided) as channel,
            closing(PixelSupplier(self.pixels, channel.id)) as supplier,
        ):
            record = partial(self.traces.record_preprocess, request.id)
            lora = tower_digest_of(request.query.lora)
            encoding = Encoding(channel, request.plan.media, supplier, record, lora)
            seconds = self.config.handle_seconds
            yield Attempt(request, channel, self.registry, encoding, self.reuse, seconds)
