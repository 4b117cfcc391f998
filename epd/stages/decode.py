"""The decode stage: take over a prompt's KV, and generate the rest of the answer."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from epd.engine.sequence import Sequence, blocks_for
from epd.errors import HandoverError
from epd.protocol.handover import KvHandle
from epd.protocol.messages import Emit, Failed, Generate, Reserve, Reserved, Timed, Token
from epd.protocol.prompt import BLOCK_SIZE
from epd.stages.generation import Generation
from epd.stages.kv_exchange import KvExchange
from epd.transfer.pulls import Pull


@dataclass(frozen=True, slots=True)
class _Handover:
    kv: KvHandle
    agents: Mapping[str, bytes]
    first_tokens: list[Token]


@dataclass(slots=True)
class _Request:
    sequence: Sequence
    since: float = field(default_factory=time.time)
    waited: float | None = None  # for its blocks, once it has them
    handover: _Handover | None = None
    pull: Pull | None = None
    pull_start: float = 0.0


class DecodeStage:
    def __init__(self, generation: Generation, exchange: KvExchange, emit: Emit) -> None:
        self._generation = generation
        self._exchange = exchange
        self._emit = emit
        self._requests: dict[str, _Request] = {}

    @property
    def requests(self) -> Collection[str]:
        return self._requests

    def reserve(self, command: Reserve | Generate) -> None:
        sequence = self._generation.add(command.request_id, command.job)
        self._requests[command.request_id] = _Request(sequence)

    def submit(self, command: Generate) -> None:
        """`first_gen_tokens` has a token for each of the job's choices."""
        request_id, job, params = command.request_id, command.job, command.params
        if params.kv_handle is None or len(params.first_gen_tokens) != len(job.choices):
            raise HandoverError("generation_only needs the kv_handle and first token of a prefill.")
        if request_id not in self._requests:
            self.reserve(command)
        request = self._requests[request_id]
        self._generation.position(request.sequence, params)
        self._exchange.check(params.kv_handle, request.sequence)
        firsts = zip(job.choices, params.first_gen_tokens, strict=True)
        first_tokens = [Token(request_id, choice, token, None, None) for choice, token in firsts]
        request.handover = _Handover(params.kv_handle, params.agents, first_tokens)

    def advance(self) -> None:
        for request_id, request in list(self._requests.items()):
            if not request.sequence.blocks:
                continue
            if request.waited is None:
                request.waited = time.time() - request.since
                self._emit(Reserved(request_id))
            if request.handover is None:
                continue
            if request.pull is None:
                request.pull_start = time.time()
                request.pull = self._pull(request.sequence, request.handover)
            elif request.pull.error:
                self._emit(Failed(request_id, request.pull.error))
            elif request.pull.succeeded:
                span = request.pull_start, time.time(), request.pull.transport, request.pull.nbytes
                self._emit(Timed(request_id, "pull_kv", *span))
                firsts = request.handover.first_tokens
                self._generation.decode(request.sequence, firsts, request.waited)
                self.release(request_id)

    def release(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def _pull(self, sequence: Sequence, handover: _Handover) -> Pull:
        """Pull only the blocks that this worker's own prefix cache lacks."""
        cached = sequence.computed // BLOCK_SIZE
        blocks = sequence.blocks[cached : blocks_for(handover.kv.tokens)]
        return self._exchange.pull(handover.kv, cached, blocks, handover.agents)
