"""Find a checkpoint's quantisation settings, and the reader of their format."""

from epd.models.checkpoint import Checkpoint, Settings
from epd.models.quantization.awq import Awq
from epd.models.quantization.compressed_tensors import CompressedTensors
from epd.models.quantization.fp8 import Fp8
from epd.models.quantization.gptq import Gptq
from epd.models.quantization.scheme import Scheme, one_of

METHODS: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
}
_KEYS = "quantization_config", "compression_config"  # the second is compressed-tensors' old one
_SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}


def read_scheme(checkpoint: Checkpoint, config: Settings) -> Scheme | None:
    """None for a checkpoint that is not quantised. `config` is its config.json."""
    if (settings := _settings(checkpoint, config)) is None:
        return None
    method = one_of(settings.with_defaults(quant_method="nothing"), "quant_method", *METHODS)
    return METHODS[method](settings)


def _settings(checkpoint: Checkpoint, config: Settings) -> Settings | None:
    places = [config, config.section("text_config")] if config.get("text_config") else [config]
    for place in places:
        for key in _KEYS:
            if place.get(key):
                return place.section(key)
    for filename, method in _SIDE_FILES.items():
        if settings := checkpoint.settings(filename, optional=True):
            return settings.with_defaults(quant_method=method)
    return None
