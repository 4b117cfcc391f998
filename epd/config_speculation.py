"""The `speculative_config` section of the settings, under vLLM's keys."""

import logging
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from epd.config_values import Count, Section

logger = logging.getLogger(__name__)

_NGRAM_METHODS = "ngram", "[ngram]", "ngram_gpu"
_MTP_METHODS = "mtp", "qwen3_5_mtp", "qwen3_next_mtp"  # `auto` takes a checkpoint's own layer first

NO_DRAFTS = {"speculative_config": {"num_speculative_tokens": 0}}  # as settings


class SpeculativeConfig(Section):
    method: Literal["auto", "ngram"] = "auto"  # `ngram` spends no memory on a draft model
    num_speculative_tokens: Annotated[int, Field(ge=0, le=32)] = 7  # 0 turns speculation off
    prompt_lookup_max: Annotated[Count, Field(le=16)] = 4
    prompt_lookup_min: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _keep_what_applies(cls, given: Any) -> Any:
        """The keys of vLLM's other methods are dropped. No method changes an answer."""
        if given is None:
            return {}
        if not isinstance(given, dict) or not given.keys() & {"method", "model"}:
            return given
        own = {key: value for key, value in given.items() if key in cls.model_fields}
        if (method := given.get("method") or given.get("model")) in _NGRAM_METHODS:
            return own | {"method": "ngram"}
        if method not in ("auto", *_MTP_METHODS):
            logger.info("speculative_config: epd makes its own drafts, in place of %.80r.", method)
        return own | {"method": "auto"}

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self
