"""The settings of a deployment."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    SecretStr,
    field_validator,
    model_validator,
)

from epd.errors import ConfigError
from epd.protocol.media import MediaOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_TEXT_ONLY_TOPOLOGY = "1P1D"  # the default for a model without a vision tower

Role = Literal["E", "P", "D", "EP", "PD", "EPD"]

_GROUP = re.compile(r"([1-9][0-9]{0,3})(EPD|EP|PD|E|P|D)")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as vLLM reads them


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([0-9.]+)([kKmM])\s*", value)):
        return round(float(match[1]) * _MULTIPLES[match[2]])
    return value


def _size(value: Any) -> Any:
    """Kubernetes writes 4Gi."""
    if isinstance(value, str):
        return f"{value}B" if value.lower().endswith("i") else value
    return _count(value)


def _listed(value: Any) -> Any:
    """A string may stand for a list: one item, items separated by commas, or a JSON array."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        lists = [
            json.loads(i) if re.match(r'\s*\[\s*"', i) else i.replace(",", " ").split()
            for i in items
        ]
        return [str(word).rstrip("/") for words in lists for word in words]
    return value


def _named_paths(value: Any) -> Any:
    """vLLM's list of `NAME=PATH` or of JSON objects with a name and a path, as a mapping."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        return value
    paths: dict[str, Any] = {}
    for entry in entries:
        match json.loads(entry) if isinstance(entry, str) and entry.startswith("{") else entry:
            case {"name": str(name), "path": path}:
                pass
            case str(text) if "=" in text:
                name, path = text.split("=", 1)
            case _:
                raise ValueError(f"{entry!r:.80} is not of the form NAME=PATH")
        if name in paths:
            raise ValueError(f"two adapters have the name {name}")
        paths[name] = path
    return paths


def _dtype(value: Any) -> Any:
    return _DTYPE_ALIASES.get(name := _lower(value), name) if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


# epd rounds to int8 at load. The others are vLLM's names for formats that a checkpoint has already.
Quantization = Literal[
    "int8", "fp8", "fbgemm_fp8", "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin",
    "moe_wna16",
]  # fmt: skip
Count = Annotated[int, BeforeValidator(_count), Field(gt=0)]
Bytes = Annotated[ByteSize, BeforeValidator(_size), Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]
Word = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)
]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]


def parse_topology(topology: str) -> dict[Role, int]:
    """How many replicas each role has: `2E1PD` is {"E": 2, "PD": 1}. Stages may be missing."""
    groups = _GROUP.findall(topology)
    stages = Counter("".join(role for _, role in groups))
    if "".join(count + role for count, role in groups) != topology or set(stages.values()) != {1}:
        raise ValueError(not_a_topology(topology))
    return {role: int(count) for count, role in groups}


def not_a_topology(text: str, text_only: bool = False) -> str:
    stages, examples = "E, P and D", "1E1P1D, 2E1P2D, 1E1PD, 1EP1D or 1EPD"
    if text_only:
        stages, examples = "P and D", "1P1D, 1P2D or 1PD"
    return (
        f"{text!r:.40} is not a topology. Give a count for each role, and name {stages} once "
        f"each, as in {examples}"
    )


def refuse_encoder(topology: str) -> None:
    """For a text-only model. Raises ConfigError, with the topology to use instead."""
    if "E" in topology:
        rest = "".join(
            f"{count}{role.removeprefix('E')}"
            for role, count in parse_topology(topology).items()
            if role != "E"
        )
        advice = f"Use {rest} in place of {topology}" if rest else "Use epd.LLM, as 1P1D or 1PD"
        raise ConfigError(f"The model is text-only, so it has no encode stage. {advice}.")


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class RoleConfig(_Section):
    """What each rank of a role gets."""

    num_gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    num_cpus: Annotated[float, Field(gt=0)] | None = None
    memory_bytes: Bytes | None = None
    resources: dict[str, Annotated[float, Field(gt=0)]] = {}
    tensor_parallel_size: Count | None = None

    @field_validator("resources")
    @classmethod
    def _are_custom(cls, resources: dict[str, float]) -> dict[str, float]:
        for name, key in {"GPU": "num_gpus", "CPU": "num_cpus", "memory": "memory_bytes"}.items():
            if name in resources:
                raise ValueError(f"{name} is no custom resource; set {key} instead")
        return resources


class ItemLimits(_Section):
    image: Annotated[int, Field(ge=0)] = 128
    video: Annotated[int, Field(ge=0)] = 8


class Config(_Section):
    """docs/configuration.md explains each key. None is a default that is worked out later."""

    model: str = DEFAULT_MODEL
    served_model_name: str | None = None
    chat_template: str | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype)] = (
        "auto"
    )
    quantization: Annotated[Quantization, BeforeValidator(_lower)] | None = None
    max_model_len: Annotated[Count, Field(ge=2)] | None = None

    enable_lora: bool = False
    lora_modules: Annotated[dict[Word, Word], BeforeValidator(_named_paths)] = {}
    max_loras: Annotated[Count, Field(le=1024)] = 1
    max_lora_rank: Annotated[Count, Field(le=1024)] = 16
    allow_runtime_lora_updating: bool = False

    topology: str = "1E1P1D"
    roles: dict[Role, RoleConfig] = {}
    tensor_parallel_size: Count = 1
    address: str | None = None
    ray_dashboard: bool = False
    network_interface: str | None = None
    heartbeat_seconds: Seconds = 15.0
    recovery_seconds: Seconds = 600.0
    drain_seconds: Annotated[float, Field(ge=0)] = 30.0

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = None
    allowed_origins: Names = ()
    max_body_bytes: Bytes = ByteSize(128 << 20)
    max_queued_requests: Count = 1024
    metrics_prefix: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*:?$")] = "epd:"

    max_num_seqs: Count = 64
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    kv_cache_bytes: Bytes | None = None
    encoder_cache_bytes: Bytes | None = None

    transport: Annotated[Literal["auto", "nixl", "shm", "inline"], BeforeValidator(_lower)] = "auto"
    pixel_ring_bytes: Bytes = ByteSize(256 << 20)
    lease_seconds: Seconds = 30.0
    handle_seconds: Seconds = 600.0

    mm_processor_kwargs: MediaOptions = MediaOptions()
    reduced_jpeg_decoding: bool = False
    limit_mm_per_prompt: ItemLimits = ItemLimits()
    max_image_bytes: Bytes = ByteSize(128 << 20)
    max_video_bytes: Bytes = ByteSize(4 << 30)
    max_image_pixels: Count = 200_000_000
    max_video_frames: Count = 768
    max_decoded_bytes: Bytes = ByteSize(2 << 30)
    media_fetch_seconds: Seconds = 120.0
    media_decode_seconds: Seconds = 300.0
    allowed_local_media_path: Path | None = None
    allowed_media_domains: Names = ()
    allowed_media_networks: Annotated[tuple[IPvAnyNetwork, ...], BeforeValidator(_listed)] = ()

    @field_validator("topology")
    @classmethod
    def _normalise_topology(cls, topology: str) -> str:
        parse_topology(topology := "".join(topology.split()).upper())
        return topology

    @field_validator("api_key")
    @classmethod
    def _is_no_placeholder(cls, key: SecretStr | None) -> SecretStr | None:
        if key and re.fullmatch(r"\$\{\w+\}", key.get_secret_value()):
            raise ValueError("variables are not expanded here; set EPD_API_KEY instead")
        return key

    @field_validator("roles", mode="before")
    @classmethod
    def _normalise_roles(cls, roles: Any) -> Any:
        if not isinstance(roles, dict):
            return roles
        return {str(role).upper(): settings or {} for role, settings in roles.items()}

    @field_validator("allowed_local_media_path")
    @classmethod
    def _resolve_folder(cls, folder: Path | None) -> Path | None:
        if folder and not (folder := folder.expanduser().resolve()).is_dir():
            raise ValueError(f"{folder} is not a folder")
        return folder

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if (self.role("E").tensor_parallel_size or 1) > 1:
            raise ValueError("an encoder has no tensor_parallel_size; add replicas instead")
        for role in self.roles:
            if self.ranks(role) > 1 and 0 < (self.role(role).num_gpus or 0) < 1:
                raise ValueError(
                    f"{role} has a fraction of a GPU, and tensor parallelism needs whole ones"
                )
        return self

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora, which --enable-lora sets")
        if (base := self.served_model_name or self.model) in self.lora_modules:
            raise ValueError(f"lora_modules: {base} is the base model's name")
        return self

    @property
    def replicas(self) -> dict[Role, int]:
        return parse_topology(self.topology)

    def for_text_only_model(self) -> Self:
        """These settings with a topology that has no encoder. One that was given must have none."""
        if "topology" in self.model_fields_set:
            refuse_encoder(self.topology)
            return self
        return self.model_copy(update={"topology": _TEXT_ONLY_TOPOLOGY})

    def role(self, role: Role) -> RoleConfig:
        """A role that is in neither `topology` nor `roles` inherits from its stages' roles."""
        olds = [old for stage in role for old in self.replicas if stage in old]
        if role in self.roles or role in self.replicas or len(olds) < len(role):
            return self.roles.get(role, RoleConfig())
        cpus = [(self.role(old).num_cpus or 0) / len(old) for old in olds]
        memory = [self.role(old).memory_bytes or 0 for old in set(olds)]
        last = self.role(olds[-1])
        return RoleConfig(
            num_cpus=sum(cpus) if all(cpus) else None,
            memory_bytes=ByteSize(sum(memory)) if all(memory) else None,
            resources=last.resources,
            tensor_parallel_size=None if role == "E" else last.tensor_parallel_size,
        )

    def step_tokens(self, on_cpu: bool) -> int:
        return self.max_num_batched_tokens or (512 if on_cpu else 4096)

    def ranks(self, role: Role) -> int:
        """The tensor-parallel size of each replica of the role."""
        return self.role(role).tensor_parallel_size or (
            1 if role == "E" else self.tensor_parallel_size
        )
