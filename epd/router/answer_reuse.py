"""Spare prefill the answers that a chat's next turn repeats: it pulls their KV from decode."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from epd.errors import EpdError
from epd.protocol.messages import ExportPrefix, ImportPrefix, Job, PrefixExported, PrefixImported
from epd.protocol.prompt import BLOCK_SIZE
from epd.router.affinity import Prefix
from epd.router.registry import WorkerRegistry
from epd.router.replicas import AttemptChannel, Replica

_LEAST_WAIT_SECONDS = 1.0  # for a pull; it may also take as long as computing the tokens would
_TIMED_PULLS = 4
_RETRY_EVERY = 16  # of the pulls that seem not to pay, one in so many is made, to time it again


class PullCosts:
    """What recent pulls took, against what prefill takes to compute a token."""

    def __init__(self) -> None:
        self.token_seconds: float | None = None  # None until prefill has reported it
        self._pulls: deque[tuple[int, float]] = deque(maxlen=_TIMED_PULLS)  # tokens and seconds
        self._skipped = 0

    def note(self, tokens: int, seconds: float) -> None:
        self._pulls.append((tokens, seconds))

    def should_pull(self, tokens: int) -> bool:
        if self.token_seconds is None or len(self._pulls) < _TIMED_PULLS:
            return True
        # A pull has a fixed cost, so fewer tokens are not taken to need less time.
        seconds = min(took * max(tokens / pulled, 1) for pulled, took in self._pulls)
        if seconds < tokens * self.token_seconds:
            return True
        self._skipped += 1
        return self._skipped % _RETRY_EVERY == 0

    def deadline(self, tokens: int) -> float:
        return max(tokens * (self.token_seconds or 0), _LEAST_WAIT_SECONDS)


class AnswerReuse:
    def __init__(self, registry: WorkerRegistry) -> None:
        self.costs = PullCosts()
        self._registry = registry

    async def pull(
        self, request_id: str, job: Job, prefix: Prefix, prefiller: Replica, cached: int
    ) -> None:
        """Lengthen `prefiller`'s `cached` blocks of the prompt, if a decoder has more and it pays.

        The pull has a channel of its own, so whatever fails in it, prefill only computes more.
        """
        with self._registry.open_channel(request_id, movable=True) as channel:
            allowed = self._registry.quarantine.allowed(channel, self._registry.ready("D"))
            decoders = [each for each in allowed if each.role == "D" and not each.unresponsive]
            if not (found := prefix.furthest_answer(decoders, cached)):
                return
            decoder, blocks = found
            if not self.costs.should_pull(tokens := (blocks - cached) * BLOCK_SIZE):
                return
            start = time.monotonic()
            with suppress(EpdError, TimeoutError):
                async with asyncio.timeout(self.costs.deadline(tokens)):
                    tokens = await self._transfer(channel, job, decoder, prefiller)
            if tokens:
                self.costs.note(tokens, time.monotonic() - start)

    async def _transfer(
        self, channel: AttemptChannel, job: Job, decoder: Replica, prefiller: Replica
    ) -> int:
        """Returns the tokens that `prefiller` has gained."""
        channel.send(channel.join(decoder, 0), ExportPrefix(channel.id, job, prefiller.transports))
        exported = await channel.expect(PrefixExported)
        if not exported.kv:
            return 0
        command = ImportPrefix(channel.id, job, exported.kv, exported.agents)
        channel.send(channel.join(prefiller, 0), command)
        imported = await channel.expect(PrefixImported)
        self.costs.token_seconds = imported.token_seconds or self.costs.token_seconds
        return imported.tokens
