"""What llmcompressor writes: FP8 or int8 as they are, or integers packed into words."""

from typing import TYPE_CHECKING

from epd.errors import ModelError
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.quantization.scheme import (
    PER_CHANNEL,
    PER_TENSOR,
    Block,
    Scheme,
    group_block,
    one_of,
    square_block,
)

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.quantized import Quantized

_FORMATS = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"
_ZEROS = "weight_zero_point"


class CompressedTensors(Scheme):
    names = ("compressed-tensors",)
    scales = ("weight_scale",)
    tensors = "weight", "weight_packed", "weight_scale", _ZEROS, "weight_g_idx"
    block_key = "group_size or block_structure"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings = settings.with_defaults()
        _refuse_more_than_weights(settings)
        one_of(settings, "format", *_FORMATS, "mixed-precision")
        self.blocks = []
        self._bits: set[int] = set()
        self._all_have_zeros = True
        groups = settings.section("config_groups")
        for group in (groups.section(name).with_defaults() for name in groups):
            if "format" in group:
                one_of(group, "format", *_FORMATS)
            if "weights" in group:  # the settings for activations are ignored
                weights = group.section("weights").with_defaults(type="int", symmetric=True)
                is_float = one_of(weights, "type", "int", "float") == "float"
                self._bits.add(one_of(weights, "num_bits", *((8,) if is_float else (4, 8))))
                if is_float:
                    one_of(weights, "symmetric", True)
                self._all_have_zeros &= not weights["symmetric"]
                self.blocks.append(_block(weights))

    def read(self, module: Weights, outputs: int, inputs: int) -> "Quantized":
        from epd.kernels.quantized import Quantized
        from epd.models.quantization.activation_order import sort_by_group

        block = self.block_of(module, "weight_scale", outputs, inputs)
        shape = module.shape("weight_scale")
        scales, zeros = block.by_row(module.read("weight_scale", *shape), outputs, inputs), None
        values, bits = self._values(module, outputs, inputs)
        if not values.is_floating_point() and (self._all_have_zeros or _ZEROS in module):
            grid = _zeros(module, bits, shape, is_packed="weight_packed" in module)
            zeros = block.by_row(grid, outputs, inputs)
        weight = Quantized(values, scales, inputs, block.group_size(inputs), zeros)
        return sort_by_group(weight, module, "weight_g_idx")

    def _values(self, module: Weights, outputs: int, inputs: int) -> tuple["Tensor", int]:
        from epd.models.quantization import words

        if "weight_packed" not in module:
            return module.read_as(["float8_e4m3fn", "int8"], "weight", outputs, inputs), 8
        bits = words.bits_of(module, "weight_packed", 1, inputs, self._bits)
        packed = module.read_as(["int32"], "weight_packed", outputs, words.words_for(inputs, bits))
        return words.packed_values(packed, bits, inputs), bits


def _zeros(module: Weights, bits: int, shape: tuple[int, ...], is_packed: bool) -> "Tensor":
    """`shape` is the scales'. Zeros are signed bytes, or are packed along the outputs."""
    from epd.models.quantization import words

    if not is_packed or module.dtype(_ZEROS) == "int8":
        signed = module.read_as(["int8"], _ZEROS, *shape)
        return signed if bits == 8 else (signed + 8).byte()
    packed = module.read_as(["int32"], _ZEROS, words.words_for(shape[0], bits), *shape[1:])
    return words.signed_if_bytes(words.unpack(packed.T, bits, shape[0]).T, bits)


def _block(weights: Settings) -> Block:
    if "strategy" not in weights:
        return group_block(weights) if "group_size" in weights else PER_TENSOR
    match one_of(weights, "strategy", "tensor", "channel", "group", "block"):
        case "group":
            return group_block(weights)
        case "block":
            return square_block(weights, "block_structure")
        case strategy:
            return PER_TENSOR if strategy == "tensor" else PER_CHANNEL


def _refuse_more_than_weights(settings: Settings) -> None:
    if settings.get("kv_cache_scheme"):
        raise ModelError(
            f"{settings.source} sets kv_cache_scheme, but epd does not quantise its KV cache. "
            "Remove that key to serve these weights with KV in --dtype."
        )
    if settings.get("sparsity_config"):
        one_of(settings.section("sparsity_config"), "format", "dense")
    if not settings.get("transform_config"):
        return
    transforms = settings.section("transform_config").section("config_groups")
    for transform in map(transforms.section, transforms):
        for use in transform.get("apply") or ():
            # These transforms are already multiplied into the weights. Others act on activations.
            where = Settings(use, f"{transform.source}: apply")
            one_of(where, "location", "weight_input", "weight_output")
