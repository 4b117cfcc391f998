"""PEFT's adapter_config.json. Each key is honoured, known to change nothing, or refused."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from epd.errors import ModelError
from epd.models.checkpoint import Settings

# These describe the training, or say which modules have tensors, which the tensors show anyway.
_HARMLESS = frozenset(
    (  # noqa: SIM905
        "auto_mapping base_model_name_or_path revision peft_version task_type inference_mode "
        "target_modules exclude_modules layers_to_transform layers_pattern lora_dropout "
        "fan_in_fan_out ensure_weight_tying megatron_core qalora_group_size runtime_config "
        "eva_config loftq_config corda_config astra_config lora_ga_config"
    ).split()
)
# The other ways to initialise, such as PiSSA and LoftQ, also rewrite the base model's weights.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_EXPLAINED = {
    "use_dora": " (DoRA)",
    "modules_to_save": " (whole modules that were trained)",
    "target_parameters": " (LoRA on stacked experts)",
}

_Rank = Annotated[int, Field(gt=0, lt=2**31)]
_MayBeNull = BeforeValidator(lambda value: value or {})


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: Annotated[dict[str, _Rank], _MayBeNull] = {}
    alpha_pattern: Annotated[dict[str, float], _MayBeNull] = {}

    @staticmethod
    def read(settings: Settings) -> "PeftConfig":
        """A key that this code does not know may be a new variant, so it must be switched off."""
        for key, value in settings.items():
            if not value or key in _HARMLESS or key in PeftConfig.model_fields:
                continue
            if value not in _ALLOWED.get(key, ()):
                raise ModelError(
                    f"{settings.source} sets {key:.80}{_EXPLAINED.get(key, '')} to {value!r:.80}, "
                    "which epd does not support. Merge the adapter into its model, and serve that."
                )
        try:
            config = PeftConfig.model_validate(settings)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _compiled(pattern)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ModelError(f"{settings.source}: {fault['loc'][0]}: {fault['msg']}.") from None
        except (re.error, OverflowError, RecursionError) as error:
            raise ModelError(
                f"{settings.source}: a key of rank_pattern or alpha_pattern is no regular "
                f"expression ({error})."
            ) from None
        return config

    def rank(self, module: str) -> int:
        """`module` is spelled as in the adapter, since that is what its patterns were made for."""
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: dict[str, Any], module: str, default: float) -> float:
    matches = (value for pattern, value in patterns.items() if _compiled(pattern).match(module))
    return float(next(matches, patterns.get(module, default)))


def _compiled(pattern: str) -> re.Pattern[str]:
    """As in PEFT, a pattern must match the end of a name, from the start of one of its parts."""
    return re.compile(rf"(.*\.)?({pattern})$")
