"""One attempt at a request: through encode, prefill and decode."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from epd.errors import MissingItem
from epd.frontend.answer import Answer, Delta
from epd.frontend.planner import Plan
from epd.frontend.query import Query
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.messages import (
    Consumer,
    Decline,
    Generate,
    Job,
    Prefilled,
    Reserve,
    Stop,
    Token,
)
from epd.protocol.prompt import MediaItem, parts_of
from epd.router.affinity import DECODE_WORK, Parts, Prefix, assign_parts, encode_work
from epd.router.answer_reuse import AnswerReuse
from epd.router.encoding import Encoding
from epd.router.registry import WorkerRegistry
from epd.router.replicas import AttemptChannel, Replica
from epd.router.traces import Trace

_RESERVATION_SECONDS = 1.0  # how long prefill may hold KV for which decode has reserved no blocks


@dataclass(slots=True)
class AcceptedRequest:
    id: str
    query: Query
    plan: Plan
    arrival: float
    trace: Trace
    cached_tokens: int | None = None  # prefix cache hits of its first prefill
    interrupted: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    """Every attempt takes memory in the order encode, decode, prefill, which rules out deadlock."""

    request: AcceptedRequest
    channel: AttemptChannel
    registry: WorkerRegistry
    encoding: Encoding
    reuse: AnswerReuse
    handle_seconds: float

    async def encode_only(self) -> DisaggregatedParams:
        params, items = self.request.plan.params, self.request.plan.prompt.items
        if not items:
            return params
        shares = await self._choose_encoders(items)
        await self.encoding.run(shares, _external_consumer(next(iter(shares))))
        for encoder in shares:
            self.channel.hand_over(encoder, self.handle_seconds)
        return self.encoding.add_to(params, items)

    def run(self, job: Job, answers: Sequence[Answer]) -> AsyncGenerator[Delta, None]:
        return {
            "context_only": self._prefill_only,
            "generation_only": self._decode_only,
            "context_and_generation": self._end_to_end,
        }[self.request.plan.params.request_type](job, answers)

    async def _prefill_only(
        self, job: Job, answers: Sequence[Answer]
    ) -> AsyncGenerator[Delta, None]:
        """KV is handed over even if `max_tokens` is 1, since the decode call may ask for more."""
        prefiller = await self._choose_prefiller(job, Prefix(job.prompt))
        await self._start_encoding(prefiller)
        longer = replace(job.sampling, max_tokens=max(job.sampling.max_tokens, 2))
        longer_job = replace(job, sampling=longer)
        consumer = _external_consumer(prefiller)
        if self.request.query.is_pulled_soon:  # its lease is brief, so it needs no inline copy
            consumer = replace(consumer, is_external=False)
        prefilled = await self._prefill(prefiller, longer_job, consumer)
        self.channel.hand_over(prefiller, self.handle_seconds)
        for token in prefilled.tokens:
            finish = job.sampling.finish(token.token, 1)
            yield self._delta(answers, replace(token, finish=finish), prefilled.handover)

    async def _decode_only(
        self, job: Job, answers: Sequence[Answer]
    ) -> AsyncGenerator[Delta, None]:
        """Prefill's tokens are held until decode's first, so a bad hand-over raises before any."""
        params, decoder = self.request.plan.params, await self._choose_decoder(job)
        logprobs = params.first_gen_log_probs if job.sampling.logprobs is not None else ()
        firsts = [
            Token("", i, token, job.sampling.finish(token, 1), logprobs[i] if logprobs else None)
            for i, token in enumerate(params.first_gen_tokens)
        ]
        deltas = [self._delta(answers, token) for token in firsts]
        if self._start_decode(decoder, job, params, answers):
            deltas.append(await self._next(decoder, answers))
        else:
            decoder.worker.send(Decline(params))
        for delta in deltas:
            yield delta
        unfinished = len(_unfinished_choices(job, answers))
        while unfinished:
            delta = await self._next(decoder, answers)
            unfinished -= answers[delta.index].finished
            yield delta

    async def _end_to_end(self, job: Job, answers: Sequence[Answer]) -> AsyncGenerator[Delta, None]:
        channel, prefix = self.channel, Prefix(job.prompt)
        prefiller = await self._choose_prefiller(job, prefix)
        await self._start_encoding(prefiller)
        decoder = await self._reserve(job, prefiller)
        consumer = None if decoder is prefiller else Consumer(decoder.transports)
        prefilled = await self._prefill(prefiller, job, consumer)
        channel.keep_only(prefiller, decoder)
        channel.join(decoder, DECODE_WORK * len(job.choices))
        deltas = [self._delta(answers, token) for token in prefilled.tokens]
        if prefilled.handover:
            self._start_decode(decoder, job, prefilled.handover, answers)
        else:
            for token in prefilled.tokens:
                self._stop_if_finished(decoder, token, answers)
        for delta in deltas:
            yield delta
        unfinished = len(_unfinished_choices(job, answers))
        if unfinished and consumer:
            await channel.reservation(_RESERVATION_SECONDS)
        pulling = True  # prefill keeps its KV until decode's first token shows that it was pulled
        try:
            while unfinished:
                delta = await self._next(decoder, answers)
                unfinished -= answers[delta.index].finished
                if pulling:
                    pulling = False
                    channel.keep_only(decoder)
                yield delta
        finally:  # a chat may also go on from an answer that its user has cut short
            for choice in job.choices:
                decoder.remember(prefix.answer_keys(answers[choice].tokens))

    async def _choose_prefiller(self, job: Job, prefix: Prefix) -> Replica:
        """The worker first gets the KV of earlier answers in the prompt, if a decoder has that."""
        prefiller = await self.registry.choose(self.channel, "P", prefix.work)
        cached = prefix.cached_blocks(prefiller)
        prefiller.remember(prefix.keys)
        if "D" not in prefiller.role and not self.request.interrupted:
            await self.reuse.pull(self.request.id, job, prefix, prefiller, cached)
        return prefiller

    async def _start_encoding(self, prefiller: Replica) -> None:
        """Start encoding the items that the prefill worker has not cached."""
        plan = self.request.plan
        missing = [item for item in plan.prompt.items if item.mm_hash not in plan.params.ec_items]
        if missing and "E" in prefiller.role:
            await self.encoding.run({prefiller: parts_of(missing)}, None)
            return
        # A retry does not trust the cache hints, since a wrong hint may be why it is needed.
        if self.channel.movable and not self.request.interrupted:
            missing = [item for item in missing if not prefiller.may_have(item.mm_hash)]
        if missing and "E" in self.registry.stages:  # with no encoder, prefill raises MissingItem
            shares = await self._choose_encoders(missing)
            await self.encoding.begin(shares, Consumer(prefiller.transports))

    async def _choose_encoders(self, items: Sequence[MediaItem]) -> dict[Replica, Parts]:
        shares = assign_parts(parts_of(items), await self.registry.candidates(self.channel, "E"))
        for encoder, parts in shares.items():
            self.registry.assign(self.channel, encoder, encode_work(parts, encoder))
        return shares

    async def _choose_decoder(self, job: Job) -> Replica:
        return await self.registry.choose(
            self.channel, "D", lambda _: DECODE_WORK * len(job.choices)
        )

    async def _reserve(self, job: Job, prefiller: Replica) -> Replica:
        """Reserve decode's blocks first, so that prefill never fills with KV that has no taker."""
        if "D" in prefiller.role or len(job.generated) + 1 == job.sampling.max_tokens:
            return prefiller
        decoder = await self._choose_decoder(job)
        self.channel.send(decoder, Reserve(self.channel.id, job))
        # If the decoder is idle, prefill starts before the reservation is confirmed.
        if decoder.has_other_work or self.request.interrupted or job.pinned:
            await self.channel.reservation(None)
        return decoder

    async def _prefill(self, prefiller: Replica, job: Job, consumer: Consumer | None) -> Prefilled:
        params = self.request.plan.params
        if consumer:
            params = replace(params, request_type="context_only")
        command = Generate(self.channel.id, job, params, consumer, self.encoding.hashes)
        self.channel.send(prefiller, command)
        self.encoding.forward_to(prefiller)
        try:
            prefilled = await self.channel.expect(Prefilled)
        except MissingItem:
            prefiller.forget(job.prompt.hashes)
            raise
        prefiller.remember(job.prompt.hashes)
        if self.request.cached_tokens is None:
            self.request.cached_tokens = prefilled.cached_tokens
        if (given := self.request.query.params) and given.ec_items:
            # Release the embeddings that prefill did not pull because it had cached them.
            prefiller.worker.send(Decline(given))
        return prefilled

    def _start_decode(
        self, decoder: Replica, job: Job, params: DisaggregatedParams, answers: Sequence[Answer]
    ) -> bool:
        """Have decode go on with the unfinished choices. Returns whether there are any."""
        if going := _unfinished_choices(job, answers):
            params = replace(params, first_gen_tokens=tuple(answers[i].tokens[-1] for i in going))
            self.channel.send(
                decoder, Generate(self.channel.id, replace(job, choices=going), params)
            )
        return bool(going)

    async def _next(self, decoder: Replica, answers: Sequence[Answer]) -> Delta:
        while answers[(token := await self.channel.expect(Token)).choice].finished:
            pass  # the token was already in flight when its choice met a stop string
        delta = self._delta(answers, token)
        self._stop_if_finished(decoder, token, answers)
        return delta

    def _stop_if_finished(self, decoder: Replica, token: Token, answers: Sequence[Answer]) -> None:
        if answers[token.choice].finished and not token.finish:
            self.channel.send(decoder, Stop(self.channel.id, token.choice))

    def _delta(
        self, answers: Sequence[Answer], token: Token, handover: DisaggregatedParams | None = None
    ) -> Delta:
        return answers[token.choice].take(token, self.request.cached_tokens or 0, handover)


def _unfinished_choices(job: Job, answers: Sequence[Answer]) -> tuple[int, ...]:
    return tuple(choice for choice in job.choices if not answers[choice].finished)


def _external_consumer(producer: Replica) -> Consumer:
    """A program that drives the stages may pull from any host, and at any time."""
    return Consumer(replace(producer.transports, shm_domain=None), is_external=True)
