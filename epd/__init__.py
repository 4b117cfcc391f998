"""A server for vision-language models that splits encode, prefill and decode."""

from importlib import import_module
from typing import TYPE_CHECKING

from epd.errors import (
    ConfigError,
    EmbeddingMismatch,
    EpdError,
    HandoverError,
    KvMismatch,
    LeaseExpired,
    MissingItem,
    ModelError,
    PlaceholderMismatch,
    RequestError,
    TransferFailed,
    Unavailable,
    UnknownVersion,
    WorkerError,
)

if TYPE_CHECKING:
    from epd.frontend.answer import Delta
    from epd.llm.api import LLM, MultimodalEncoder
    from epd.llm.results import Choice, Result
    from epd.protocol.handover import DisaggregatedParams
    from epd.protocol.sampling import Logprobs, SamplingParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Choice",
    "ConfigError",
    "Delta",
    "DisaggregatedParams",
    "EmbeddingMismatch",
    "EpdError",
    "HandoverError",
    "KvMismatch",
    "LeaseExpired",
    "Logprobs",
    "MissingItem",
    "ModelError",
    "MultimodalEncoder",
    "PlaceholderMismatch",
    "RequestError",
    "Result",
    "SamplingParams",
    "TransferFailed",
    "Unavailable",
    "UnknownVersion",
    "WorkerError",
    "__version__",
]

# Imported on first use, so that `import epd` needs neither Ray nor torch.
_HOMES = {
    "LLM": "epd.llm.api",
    "MultimodalEncoder": "epd.llm.api",
    "Choice": "epd.llm.results",
    "Result": "epd.llm.results",
    "Delta": "epd.frontend.answer",
    "DisaggregatedParams": "epd.protocol.handover",
    "SamplingParams": "epd.protocol.sampling",
    "Logprobs": "epd.protocol.sampling",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'epd' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
