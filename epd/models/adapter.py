"""Read a PEFT adapter and check it against a model, without torch."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize, safe_open

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family
from epd.models.hub import find_files
from epd.models.peft_config import PeftConfig
from epd.protocol.lora import DECODER_PREFIX, Adapter, LoraPair

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Some trainers leave PEFT's own name for the adapter, such as `default`, in the tensors' names.
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
_UNADAPTED = {
    r"lora_embedding_[AB]|\bembed_tokens|\blm_head\b": "embeddings or the output head",
    r"\.experts\.": "routed experts",
    r"lora_magnitude_vector": "DoRA's magnitudes",
    r"\.bias$": "biases",
}
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": np.uint16}

Shapes = dict[str, tuple[int, ...]]


class _Target(NamedTuple):
    """A module's two tensors in the adapter's file."""

    a: str
    b: str
    scale: float


def read_adapter(path: str, family: Family, max_rank: int) -> Adapter:
    """`path` is a folder or a name on the hub. Raises ModelError for any fault."""
    try:
        folder = find_files(path, [_CONFIG, _WEIGHTS])
        config = PeftConfig.read(Checkpoint(path, folder).settings(_CONFIG))
        if not (file := folder / _WEIGHTS).is_file():
            raise ModelError(f"{path} has no {_WEIGHTS}. epd reads no pickled .bin files.")
        # The header comes first, so that no more is read than an adapter of this model can have.
        targets = _targets(path, _shapes(file), config, family, max_rank)
        tensors = dict(deserialize(file.read_bytes()))
        pairs = {module: _pair(tensors, target) for module, target in sorted(targets.items())}
    except (SafetensorError, OSError, ValueError, KeyError, RuntimeError) as error:
        raise ModelError(f"{path} is damaged or cannot be read ({error}).") from None
    digest, largest = blake3(), 0.0
    for module, pair in pairs.items():
        digest.update(repr((module, pair)).encode()).update(pair.a_bytes).update(pair.b_bytes)
        if not np.isfinite(own := np.max([np.abs(pair.a).max(), np.abs(pair.b).max()])):
            raise ModelError(f"{path} has values for {module} that are NaN or infinite.")
        largest = max(largest, float(own))
    touches_tower = not all(module.startswith(DECODER_PREFIX) for module in pairs)
    return Adapter(digest.hexdigest(16), touches_tower, largest, pairs)


def _targets(
    path: str, shapes: Shapes, config: PeftConfig, family: Family, max_rank: int
) -> dict[str, _Target]:
    """By module, under the names that epd uses."""
    base = family.weight_shapes
    modules = {name.rpartition(".")[0] for name in base}
    targets = {}
    for written, names in _tensors_by_module(path, shapes).items():
        if (module := family.rename(f"{written}.").removesuffix(".")) not in modules:
            raise ModelError(f"{path} adapts {written}, which {family.checkpoint.name} lacks.")
        if names.keys() != {"A", "B"} or module in targets:
            raise ModelError(f"{path} needs exactly one lora_A and one lora_B for {written}.")
        a, b, rank = shapes[names["A"]], shapes[names["B"]], config.rank(written)
        if len(a) != 2 or len(b) != 2:
            raise ModelError(f"{path} adapts {written}, and epd adapts no convolutions.")
        if (a[0], b[1]) != (rank, rank):
            raise ModelError(
                f"{path}: {written} has tensors of shapes {a} and {b}, but {_CONFIG} gives it "
                f"rank {rank}."
            )
        if rank > max_rank:
            raise ModelError(
                f"{path} has rank {rank} for {written}. Raise --max-lora-rank from {max_rank}."
            )
        # A packed weight's shape is not in the header. The workers, which unpack it, check that.
        if (shape := base.get(f"{module}.weight", (b[0], a[1]))) != (b[0], a[1]):
            raise ModelError(
                f"{path} is for another model: it takes {written} to have shape {(b[0], a[1])}, "
                f"and {family.checkpoint.name} has {shape}."
            )
        targets[module] = _Target(names["A"], names["B"], config.scale(written))
    return targets


def _tensors_by_module(path: str, shapes: Shapes) -> dict[str, dict[str, str]]:
    """For each module as the adapter spells it, the names of its tensors `A` and `B`."""
    modules: dict[str, dict[str, str]] = {}
    for name in shapes:
        for pattern, what in _UNADAPTED.items():
            if re.search(pattern, name):
                raise ModelError(f"{path} has {name:.200}, and epd does not adapt {what}.")
        if not (match := _TENSOR.fullmatch(name)):
            raise ModelError(f"{path} has {name:.200}, which is neither a lora_A nor a lora_B.")
        if modules.setdefault(match[1], {}).setdefault(match[2], name) != name:
            raise ModelError(f"{path} holds more than one adapter for {match[1]:.200}.")
    if not modules:
        raise ModelError(f"{path} has no tensors in {_WEIGHTS}.")
    return modules


def _shapes(file: Path) -> Shapes:
    with safe_open(file, framework="numpy") as tensors:
        names = tensors.keys()
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}


def _pair(tensors: dict[str, Any], target: _Target) -> LoraPair:
    with np.errstate(all="ignore"):  # the caller refuses what overflows
        a, b = _float32(tensors[target.a]), _float32(tensors[target.b]) * np.float32(target.scale)
    return LoraPair(len(a), (len(b), a.shape[1]), a.tobytes(), b.tobytes())


def _float32(tensor: dict[str, Any]) -> NDArray[np.float32]:
    if (kind := tensor["dtype"]) not in _DTYPES:
        raise ValueError(f"it has tensors of {kind}, and not of {', '.join(_DTYPES)}")
    values = np.frombuffer(tensor["data"], _DTYPES[kind]).reshape(tensor["shape"])
    if kind == "BF16":  # the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
