"""Read a config's RoPE, in transformers 5's spelling or the older one."""

import math
from dataclasses import dataclass, replace

from epd.errors import ModelError
from epd.layers.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from epd.models.checkpoint import Settings

_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_MROPE_KEYS = {"mrope_section", "mrope_interleaved"}
_YARN_KEYS = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"}
_KEYS_BY_TYPE: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _ORIGINAL, *_YARN_KEYS},
}


@dataclass(frozen=True, slots=True)
class Mrope:
    """How the rotary pairs are divided among time, row and column."""

    section: tuple[int, ...]  # how many pairs each axis gets, unless the config says
    interleaved: bool = False


def rope_parameters(text: Settings) -> Settings:
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    return (text.section(key) if key in text else Settings({}, text.source)).with_defaults()


def read_rope(
    text: Settings,
    head_dim: int,
    mrope: Mrope | None = None,
    *,
    parameters: Settings | None = None,
    partial: bool = False,
) -> Rope:
    """`parameters` stand in for those of `text`, for a model that has a set for each layer type.

    `partial` says that the architecture honours `partial_rotary_factor`.
    """
    given = rope_parameters(text) if parameters is None else parameters
    for name in ("rope_type", "type"):
        given.allow_only(name, *_KEYS_BY_TYPE, *(["mrope"] if mrope else []))
    kind = given.get("rope_type", given.get("type", "default")).replace("mrope", "default")
    for unknown in (
        given.keys() - _COMMON_KEYS - _KEYS_BY_TYPE[kind] - (_MROPE_KEYS if mrope else set())
    ):
        given.allow_only(unknown)
    if not partial:
        for settings in (text, given):
            settings.allow_only("partial_rotary_factor", 1)
    given = Settings(given, given.source if kind == "default" else f"{given.source} ({kind})")
    theta = _positive(given if "rope_theta" in given else text, "rope_theta")
    share = given.get("partial_rotary_factor", text.get("partial_rotary_factor", 1))
    if kind == "proportional":  # the pairs span the whole head, and the slow ones stand still
        scaling = LinearScaling(_positive(given.with_defaults(factor=1), "factor"))
        return Rope(head_dim, theta, scaling, turning_pairs=int(share * head_dim // 2))
    rope = _scaled(Rope(int(head_dim * share), theta), kind, given, text)
    return replace(rope, axes=_mrope_axes(given, mrope, rope.dim // 2)) if mrope else rope


def _scaled(rope: Rope, kind: str, given: Settings, text: Settings) -> Rope:
    if kind == "default":
        return rope
    factor = _positive(given, "factor")
    if kind == "linear":
        return replace(rope, scaling=LinearScaling(factor))
    given = given.with_defaults(
        beta_slow=1, beta_fast=32, **{_ORIGINAL: text["max_position_embeddings"]}
    )
    original = int(_positive(text if _ORIGINAL in text else given, _ORIGINAL))
    if kind == "llama3":
        turns = _positive(given, "low_freq_factor"), _positive(given, "high_freq_factor")
        if turns[0] >= turns[1]:
            raise ModelError(f"{given.source}: high_freq_factor must be above low_freq_factor.")
        return replace(rope, scaling=Llama3Scaling(factor, original, *turns))
    turns = _positive(given, "beta_slow"), _positive(given, "beta_fast")
    scaling = YarnScaling(factor, original, *turns, given.get("truncate", True))
    return replace(rope, scaling=scaling, attention_factor=_yarn_attention_factor(given, factor))


def _yarn_attention_factor(given: Settings, factor: float) -> float:
    """Sharpens the softmax, which a longer context would otherwise flatten."""

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in given:
        return _positive(given, "attention_factor")
    if given.get("mscale") and given.get("mscale_all_dim"):
        return magnitude(given["mscale"]) / magnitude(given["mscale_all_dim"])
    return magnitude(1)


def _positive(settings: Settings, key: str) -> float:
    value = settings[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"{settings.source}: {key} is {value!r}, but must be a number above 0.")
    return value


def _mrope_axes(rope: Settings, mrope: Mrope, pairs: int) -> tuple[int, ...]:
    rope.allow_only("mrope_interleaved", mrope.interleaved)
    section = rope.get("mrope_section", mrope.section)
    if len(section) != 3 or sum(section) != pairs:
        raise ModelError(
            f"{rope.source}: mrope_section is {section}, but must be three counts that add up to "
            f"{pairs}."
        )
    if mrope.interleaved:
        return tuple(i % 3 if i < 3 * section[i % 3] else 0 for i in range(pairs))
    return tuple(axis for axis, count in enumerate(section) for _ in range(count))
