"""What one stage tells the next."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from epd.errors import HandoverError, UnknownVersion
from epd.protocol.handles import Handle, Natural
from epd.protocol.prompt import Grid
from epd.protocol.sampling import Logprobs

PARAMS_VERSION = 1

RequestType = Literal["context_only", "generation_only", "context_and_generation"]


@dataclass(frozen=True, slots=True)
class EncodedItem:
    """An item's embeddings: a handle for each part, to rows of `width` values."""

    parts: tuple[Handle, ...]
    part_tokens: tuple[Natural, ...]
    grid: Grid
    width: int
    dtype: str
    model: str  # the checkpoint's identity
    time_step: float = 1.0


@dataclass(frozen=True, slots=True)
class KvLayout:
    """The whole model's KV block: [kv_heads, layers, 2, block_size, head_dim]."""

    kv_heads: int
    layers: int
    block_size: int
    head_dim: int
    dtype: str
    model: str


@dataclass(frozen=True, slots=True)
class KvHandle:
    """The state of a prompt's first `tokens` tokens.

    The region `kv` is [shard, block, kv_heads / shards, ...]: each shard is one rank's heads.
    """

    tokens: int
    prompt_digest: str
    layout: KvLayout
    shards: int
    regions: dict[str, Handle]


@dataclass(frozen=True, slots=True, kw_only=True)
class DisaggregatedParams:
    """All that passes between stages, besides the token ids and the tensors that are pulled."""

    __pydantic_config__ = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}  # noqa: RUF012

    request_type: RequestType = "context_and_generation"
    multimodal_hashes: tuple[str, ...] = ()
    ec_items: dict[str, EncodedItem] = field(default_factory=dict, repr=False)  # by mm_hash
    # Each prompt token's time, row and column. Later tokens take their index plus the delta.
    mrope_position_ids: tuple[tuple[Natural, ...], ...] | None = field(default=None, repr=False)
    mrope_position_deltas: int | None = None
    ctx_request_id: str | None = None
    kv_handle: KvHandle | None = field(default=None, repr=False)
    first_gen_tokens: tuple[int, ...] = ()  # one for each choice
    first_gen_log_probs: tuple[Logprobs, ...] = ()
    agents: dict[str, bytes] = field(default_factory=dict, repr=False)  # NIXL metadata, by name
    lora_digest: str | None = None  # of the adapter that the embeddings or the KV depend on
    version: int = PARAMS_VERSION

    def __post_init__(self) -> None:
        _check_version(self.version)
        if self.request_type not in get_args(RequestType):
            raise HandoverError(
                f"request_type is {self.request_type!r}, and must be one of "
                f"{', '.join(get_args(RequestType))}."
            )
        if (self.mrope_position_ids is None) != (self.mrope_position_deltas is None):
            raise HandoverError(
                "mrope_position_ids and mrope_position_deltas must be given both or neither."
            )

    def to_json(self) -> str:
        return _PARAMS.dump_json(self).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "DisaggregatedParams":
        try:
            # Check the version first, since another version may have other fields.
            _check_version(_Envelope.model_validate_json(text).version)
            return _PARAMS.validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "the text"
            raise HandoverError(f"Not DisaggregatedParams: {where}: {fault['msg']}.") from error


class _Envelope(BaseModel):
    version: int


def _check_version(version: int) -> None:
    if version != PARAMS_VERSION:
        raise UnknownVersion("DisaggregatedParams", version, PARAMS_VERSION)


def checked(params: DisaggregatedParams) -> DisaggregatedParams:
    """Check params that a program made or changed. The error names a field of the wrong type."""
    return DisaggregatedParams.from_json(_PARAMS.dump_json(params, warnings=False, fallback=repr))


def handles_in(params: DisaggregatedParams) -> list[Handle]:
    embeddings = [handle for item in params.ec_items.values() for handle in item.parts]
    return embeddings + list(params.kv_handle.regions.values() if params.kv_handle else ())


_PARAMS = TypeAdapter(DisaggregatedParams)
