"""The decode stage: pull a prompt's state from prefill, and have the engine generate the rest."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from epd.engine.core import Engine
from epd.engine.outputs import Admitted
from epd.errors import HandoverError
from epd.protocol.handover import KvHandle
from epd.protocol.messages import Emit, Failed, Generate, Reserve, Reserved, SpanEvent
from epd.stages.kv_exchange import KvExchange
from epd.stages.positions import check_positions
from epd.transfer.pulls import Pull


@dataclass(slots=True)
class _Import:
    """A request whose state has not arrived yet. The pull needs both its blocks and its handle."""

    is_admitted: bool = False
    handover: tuple[Generate, KvHandle] | None = None


class DecodeStage:
    def __init__(self, engine: Engine, exchange: KvExchange, emit: Emit) -> None:
        self._engine = engine
        self._exchange = exchange
        self._emit = emit
        self._imports: dict[str, _Import] = {}

    @property
    def requests(self) -> Collection[str]:
        return self._imports

    def reserve(self, command: Reserve | Generate) -> None:
        self._engine.add(command.request_id, command.job, remote_prefill=True)
        self._imports[command.request_id] = _Import()

    def submit(self, command: Generate) -> None:
        """`first_gen_tokens` has a token for each of the job's choices."""
        job, params = command.job, command.params
        if params.kv_handle is None or len(params.first_gen_tokens) != len(job.choices):
            raise HandoverError("generation_only needs the kv_handle and first token of a prefill.")
        if command.request_id not in self._imports:
            self.reserve(command)
        check_positions(params, job.prompt, self._engine.runner.decoder.config)
        self._exchange.check(params.kv_handle, job, params.mrope_position_deltas or 0)
        self._imports[command.request_id].handover = command, params.kv_handle
        self._pull_if_ready(command.request_id)

    def on_admitted(self, event: Admitted) -> None:
        if pending := self._imports.get(event.request_id):
            pending.is_admitted = True
            self._emit(Reserved(event.request_id))
            self._pull_if_ready(event.request_id)

    def advance(self) -> None:
        """Nothing is left to do here: a request moves on when its pull ends."""

    def release(self, request_id: str) -> None:
        self._imports.pop(request_id, None)

    def _pull_if_ready(self, request_id: str) -> None:
        pending = self._imports[request_id]
        if pending.is_admitted and pending.handover:
            command, kv = pending.handover
            targets = self._engine.import_state(request_id)
            on_result = partial(self._on_pulled, pending, command, time.time())
            self._exchange.pull(kv, targets, command.params.agents, on_result)

    def _on_pulled(self, pending: _Import, command: Generate, start: float, pull: Pull) -> None:
        request_id, params = command.request_id, command.params
        if self._imports.get(request_id) is not pending:  # it was released meanwhile
            return
        if pull.error:
            self._emit(Failed(request_id, pull.error))
            return
        self._emit(
            SpanEvent(request_id, "pull_kv", start, time.time(), pull.transport, pull.nbytes)
        )
        firsts = dict(zip(command.job.choices, params.first_gen_tokens, strict=True))
        self._engine.start_decoding(request_id, firsts, params.mrope_position_deltas)
        self.release(request_id)
