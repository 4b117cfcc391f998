"""Copy a cached prefix from a decode worker to a prefill worker, whose prefix cache then has it."""

import time
from dataclasses import replace
from functools import partial

from epd.engine.cache.prefixes import IncomingPrefix, expect_prefix, hold_prefix
from epd.engine.core import Engine
from epd.engine.request import Request, Sequence
from epd.protocol.handover import KvHandle
from epd.protocol.messages import (
    Emit,
    ExportPrefix,
    Failed,
    ImportPrefix,
    Job,
    PrefixExported,
    PrefixImported,
    SpanEvent,
)
from epd.stages.kv_exchange import KvExchange
from epd.transfer.pulls import Pull
from epd.transfer.transfers import Transfers


class PrefixExchange:
    """It keeps no requests: an export ends with its lease, and an import with its pull."""

    def __init__(
        self, engine: Engine, exchange: KvExchange, transfers: Transfers, emit: Emit
    ) -> None:
        self._engine = engine
        self._exchange = exchange
        self._transfers = transfers
        self._emit = emit

    def export(self, command: ExportPrefix) -> None:
        def report(kv: KvHandle | None) -> None:
            self._emit(PrefixExported(command.request_id, kv, self._transfers.agents))

        tokens, state = hold_prefix(self._engine.cache, _sequence_of(command))
        if not tokens:
            report(None)
            return
        job = _first_tokens(command.job, tokens)
        self._exchange.export(command.request_id, state, job, 0, command.transports, report)

    def pull(self, command: ImportPrefix) -> None:
        """A crowded pool takes no prefix, since the requests that run there may need the blocks."""
        engine, kv = self._engine, command.kv
        self._exchange.check(kv, _first_tokens(command.job, kv.tokens), 0)
        if engine.is_crowded or not (
            prefix := expect_prefix(engine.cache, _sequence_of(command), kv.tokens)
        ):
            self._emit(PrefixImported(command.request_id, 0, None))
            return
        on_result = partial(self._on_pulled, command.request_id, prefix, time.time())
        self._exchange.pull(kv, prefix.targets, command.agents, on_result)

    def _on_pulled(self, request_id: str, prefix: IncomingPrefix, start: float, pull: Pull) -> None:
        prefix.end(is_filled=not pull.error)
        if pull.error:
            self._emit(Failed(request_id, pull.error))
            return
        span = start, time.time(), pull.transport, pull.nbytes
        self._emit(SpanEvent(request_id, "pull_kv", *span))
        token_seconds = self._engine.stats.prefill_token_seconds
        self._emit(PrefixImported(request_id, prefix.new_tokens, token_seconds))


def _sequence_of(command: ExportPrefix | ImportPrefix) -> Sequence:
    return Request(command.request_id, command.job).sequences[0]


def _first_tokens(job: Job, count: int) -> Job:
    return replace(job, prompt=replace(job.prompt, token_ids=job.prompt.token_ids[:count]))
