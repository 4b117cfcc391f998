"""What a router and a worker say to each other. Commands arrive in the order they were sent."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from epd.protocol.handles import Handle, Transport, Transports
from epd.protocol.handover import DisaggregatedParams, KvHandle
from epd.protocol.lora import Adapter
from epd.protocol.prompt import Box, PartKey, Prompt
from epd.protocol.sampling import FinishReason, Logprobs, Sampling


def attempt_id(request_id: str, gateway: str, number: int) -> str:
    """What workers call a request. Each attempt at a client's request has an id of its own."""
    return f"{request_id}/{gateway}.{number}"


def gateway_of(attempt: str) -> str:
    return attempt.rpartition("/")[2].partition(".")[0]


@dataclass(frozen=True, slots=True)
class Job:
    """A request as the language model sees it: token ids and metadata, and no media."""

    prompt: Prompt
    sampling: Sampling
    priority: tuple[int, float]  # the client's priority, then the arrival time; lowest goes first
    choices: tuple[int, ...] = (0,)
    generated: tuple[int, ...] = ()  # a single choice's output in earlier attempts, to resume from
    pinned: bool = False  # the request cannot be resumed, so it must not be preempted


@dataclass(frozen=True, slots=True)
class Consumer:
    """The process that will pull the tensors that a command produces."""

    transports: Transports
    is_external: bool = False  # it may pull minutes later, so its leases must not fill a pool


@dataclass(frozen=True, slots=True)
class Encode:
    """Answered by `NeedPixels` for each item that is not cached, and by `Encoded`s."""

    request_id: str
    parts: Mapping[PartKey, int]  # the parts that this encoder gets, with their token counts
    consumer: Consumer | None  # None if this worker will prefill the request itself
    lora: str | None = None  # the digest of the request's adapter, if that touches the tower


@dataclass(frozen=True, slots=True)
class PartLayout:
    index: int  # in its item
    shape: tuple[int, int, int, int]
    keep: Box | None


@dataclass(frozen=True, slots=True)
class SupplyPixels:
    """`handle` holds the parts' uint8 pixels, one part after another."""

    request_id: str
    mm_hash: str
    parts: tuple[PartLayout, ...]
    handle: Handle
    agents: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, slots=True)
class EmbeddingFormat:
    """What embeddings must have in common with the model that takes them."""

    width: int
    dtype: str
    model: str


@dataclass(frozen=True, slots=True)
class Encoded:
    """Parts that have become ready: an encoder's event, which goes on to prefill as a command.

    A request's first `Encoded` comes when the encoder starts on it, and may have no parts.
    """

    request_id: str
    parts: Mapping[PartKey, Handle]
    last: bool
    origin: EmbeddingFormat
    agents: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Reserve:
    """Take blocks for the KV that prefill is about to make. Answered by `Reserved`."""

    request_id: str
    job: Job


@dataclass(frozen=True, slots=True)
class Generate:
    """`params.request_type` says who answers: prefill by `Prefilled`, decode by `Token`s."""

    request_id: str
    job: Job
    params: DisaggregatedParams
    consumer: Consumer | None = None  # who will pull the KV of a `context_only` request
    coming: frozenset[str] = frozenset()  # items whose parts will follow as `Encoded`


@dataclass(frozen=True, slots=True)
class ExportPrefix:
    """Lease as much of the prompt as the prefix cache has. Answered by `PrefixExported`."""

    request_id: str
    job: Job
    transports: Transports  # of the worker that will pull it


@dataclass(frozen=True, slots=True)
class ImportPrefix:
    """Pull the start of the prompt into the prefix cache. Answered by `PrefixImported`."""

    request_id: str
    job: Job
    kv: KvHandle
    agents: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Stop:
    """End one choice, and let the others go on."""

    request_id: str
    choice: int


@dataclass(frozen=True, slots=True)
class Release:
    """Stop the request's work, and free all that it holds."""

    request_id: str


@dataclass(frozen=True, slots=True)
class Renew:
    """These requests are alive. A worker releases a request that is not renewed in time."""

    request_ids: tuple[str, ...]
    seconds: float | None = None  # by default, `lease_seconds`


@dataclass(frozen=True, slots=True)
class Decline:
    """Tell the owners of the handles in `params` that no pull will come."""

    params: DisaggregatedParams


@dataclass(frozen=True, slots=True)
class LoadLora:
    """Keep the adapter until `UnloadLora`. Answered by `LoraLoaded` or `Failed`."""

    request_id: str  # empty if nobody waits for the answer
    adapter: Adapter


@dataclass(frozen=True, slots=True)
class UnloadLora:
    digest: str


# The commands that may allocate memory.
WorkCommand = Encode | SupplyPixels | Encoded | Reserve | Generate | ExportPrefix | ImportPrefix
Command = WorkCommand | Stop | Release | Renew | Decline | LoadLora | UnloadLora


@dataclass(frozen=True, slots=True)
class NeedPixels:
    request_id: str
    mm_hash: str
    parts: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reserved:
    request_id: str


@dataclass(frozen=True, slots=True)
class PrefixExported:
    request_id: str
    kv: KvHandle | None  # None if nothing of the prompt is cached
    agents: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, slots=True)
class PrefixImported:
    request_id: str
    tokens: int  # by how much the cached prefix has grown
    token_seconds: float | None  # the worker's mean time to compute a token of a prompt


@dataclass(frozen=True, slots=True)
class LoraLoaded:
    request_id: str


@dataclass(frozen=True, slots=True)
class Token:
    request_id: str
    choice: int
    token: int
    finish: FinishReason | None
    logprobs: Logprobs | None


@dataclass(frozen=True, slots=True)
class Prefilled:
    request_id: str
    tokens: tuple[Token, ...]  # one for each choice
    cached_tokens: int  # how much of the prompt the prefix cache had
    handover: DisaggregatedParams | None  # of a `context_only`


@dataclass(frozen=True, slots=True)
class Failed:
    """The worker has released the request."""

    request_id: str
    error: BaseException


SpanName = Literal[
    "preprocess", "encode", "prefill", "decode", "pull_pixels", "pull_embeddings", "pull_kv"
]


@dataclass(frozen=True, slots=True)
class SpanEvent:
    """A span of the request's trace, in seconds since the epoch by its worker's clock."""

    request_id: str
    name: SpanName
    start: float
    end: float
    transport: str | None = None
    nbytes: int | None = None


Event = (
    NeedPixels
    | Encoded
    | Reserved
    | PrefixExported
    | PrefixImported
    | Prefilled
    | Token
    | Failed
    | SpanEvent
    | LoraLoaded
)
Emit = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Hint:
    """What one gateway knows of a worker's load and caches. The worker tells the other gateways."""

    gateway: str
    backlog: int | None  # the work that the gateway has there; None once the gateway is gone
    cached: tuple[Hashable, ...] = ()  # keys of the items and prefix blocks that it has sent there


@dataclass(frozen=True, slots=True)
class Load:
    """What a worker holds now."""

    running: int = 0
    kv_blocks_held: int = 0
    leases: int = 0
    encoder_cache_bytes: int = 0
    encoder_cache_bytes_held: int = 0
    fallbacks: tuple[str, ...] = ()  # each link to a peer that tensors avoid, and why


@dataclass(slots=True)
class StageCounts:
    batches: int = 0
    batched: int = 0  # parts or sequences, over all batches
    started: int = 0  # requests
    queue_seconds: float = 0.0
    busy_seconds: float = 0.0  # in steps
    cache_queries: int = 0  # parts for encode, and tokens for the others
    cache_hits: int = 0
    drafted: int = 0  # tokens
    accepted: int = 0  # of those


@dataclass(frozen=True, slots=True)
class Counts:
    """What a worker has done since it started, and how full it is."""

    stages: Mapping[str, StageCounts]
    pulled_bytes: Mapping[Transport, int]
    pull_seconds: Mapping[Transport, float]
    fallbacks: Mapping[Transport, int]
    kv_usage: float | None
    kv_sequences: int = 0  # that hold those blocks
    encode_queue: int = 0  # requests in the encode stage
    fastest_decode_step: float | None = None  # in seconds; it is a step's fixed cost, or nearly
    draft_model_bytes: int = 0
    taken_at: float = field(default_factory=time.time)  # by the worker's clock


class Latencies(NamedTuple):
    """How a gateway's requests have fared against the targets of `autoscaling`."""

    waiting: int = 0  # requests that have no token yet
    first_tokens: int = 0
    late_first_tokens: int = 0
    answers: int = 0
    slow_answers: int = 0  # whose mean ITL was above the target


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a worker turned out to have, once loaded."""

    kv_tokens: int | None  # None without a KV pool
    kernels: str
    transports: Transports
    fallbacks: tuple[str, ...] = ()  # each check that failed at start, and what runs instead
