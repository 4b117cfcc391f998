"""FP8 with a scale for each block, each channel or the whole tensor."""

from typing import TYPE_CHECKING

from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.quantization.scheme import PER_CHANNEL, PER_TENSOR, Scheme, one_of, square_block

if TYPE_CHECKING:
    from epd.kernels.quantized import Quantized


class Fp8(Scheme):
    names = "fp8", "fbgemm_fp8"
    scales = "weight_scale_inv", "weight_scale"  # both multiply the values
    tensors = "weight", *scales
    block_key = "weight_block_size"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings = settings.with_defaults(fmt="e4m3", scale_fmt="float", expert_dtype="fp8")
        one_of(settings, "fmt", "e4m3")
        one_of(settings, "scale_fmt", "float")
        one_of(settings, "expert_dtype", "fp8")
        self.blocks = [PER_TENSOR, PER_CHANNEL]
        if self.block_key in settings:
            self.blocks.append(square_block(settings, self.block_key))

    def read(self, module: Weights, outputs: int, inputs: int) -> "Quantized":
        from epd.kernels.quantized import Quantized

        values = module.read_as(["float8_e4m3fn"], "weight", outputs, inputs)
        name = next(name for name in self.scales if name in module)
        block = self.block_of(module, name, outputs, inputs)
        scales = block.by_row(module.read(name, *module.shape(name)), outputs, inputs)
        return Quantized(values, scales, inputs, block.group_size(inputs))
