"""The `speculative_config` section of the settings, under vLLM's keys."""

import logging
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from epd.config_values import Count, Section

logger = logging.getLogger(__name__)

_NGRAM_METHODS = "ngram", "[ngram]", "ngram_gpu"
_MTP_METHODS = "mtp", "qwen3_5_mtp", "qwen3_next_mtp"  # `auto` takes a checkpoint's own layer first
_LOOKUP_MAX, _LONGEST_LOOKUP = 4, 16  # the default of `prompt_lookup_max`, and its limit

NO_DRAFTS = {"speculative_config": {"num_speculative_tokens": 0}}  # as settings


class SpeculativeConfig(Section):
    method: Literal["auto", "ngram"] = "auto"  # `ngram` spends no memory on a draft model
    num_speculative_tokens: Annotated[int, Field(ge=0, le=32)] = 7  # 0 turns speculation off
    prompt_lookup_max: Annotated[Count, Field(le=_LONGEST_LOOKUP)] = _LOOKUP_MAX
    prompt_lookup_min: Annotated[Count, Field(le=_LONGEST_LOOKUP)] = 1

    @model_validator(mode="before")
    @classmethod
    def _keep_what_applies(cls, given: Any) -> Any:
        """As in vLLM, null means the default. The keys of vLLM's other methods are dropped."""
        if not isinstance(given, dict):
            return {} if given is None else given
        own = {key: value for key, value in given.items() if value is not None}
        if isinstance(least := own.get("prompt_lookup_min"), int):
            own.setdefault("prompt_lookup_max", min(max(least, _LOOKUP_MAX), _LONGEST_LOOKUP))
        if not isinstance(method := own.get("method") or own.get("model"), str):
            return own
        own.pop("model", None)
        if unused := sorted(map(str, own.keys() - cls.model_fields.keys())):
            logger.warning("speculative_config: epd ignores these keys: %.200r.", unused)
        if method not in ("auto", *_NGRAM_METHODS, *_MTP_METHODS):
            logger.warning(
                "speculative_config: epd makes its own drafts, in place of %.80r. To switch them "
                "off, set num_speculative_tokens to 0.",
                method,
            )
        known = {key: value for key, value in own.items() if key in cls.model_fields}
        return known | {"method": "ngram" if method in _NGRAM_METHODS else "auto"}

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self
