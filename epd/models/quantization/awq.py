"""AutoAWQ's `gemm` layout: four bits, with a word for eight outputs of one input."""

from typing import TYPE_CHECKING

from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.quantization.scheme import Scheme, group_block, one_of

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.quantized import Quantized

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Scheme):
    names = "awq", "awq_marlin", "moe_wna16"
    scales = ("scales",)
    tensors = "qweight", "qzeros", "scales"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings = settings.with_defaults(version="gemm", format="gemm", zero_point=True)
        one_of(settings, "w_bit" if "w_bit" in settings else "bits", 4)
        one_of(settings, "version", "gemm")
        one_of(settings, "format", "gemm")  # GPTQModel's word for the version
        self.block_key = "q_group_size" if "q_group_size" in settings else "group_size"
        self.blocks = [group_block(settings, self.block_key)]
        self._has_zeros = settings["zero_point"]

    def read(self, module: Weights, outputs: int, inputs: int) -> "Quantized":
        from epd.kernels.quantized import Quantized, unpack_nibbles
        from epd.models.quantization.words import as_bytes, transpose_nibbles, words_for

        def by_output(name: str, rows: int) -> "Tensor":
            words = module.read_as(["int32"], name, rows, words_for(outputs, 4))
            by_word = transpose_nibbles(as_bytes(words)).view(words.shape[1], 8, -1)
            return by_word.index_select(1, words.new_tensor(_NIBBLE_OF_OUTPUT)).flatten(0, 1)

        block = self.block_of(module, "scales", outputs, inputs, transposed=True)
        _, groups = block.grid(outputs, inputs)
        values, zeros = by_output("qweight", inputs)[:outputs], None
        if self._has_zeros or "qzeros" in module:
            zeros = unpack_nibbles(by_output("qzeros", groups))[:outputs, :groups]
        scales = module.read("scales", groups, outputs).T
        return Quantized(values, scales, inputs, block.group_size(inputs), zeros)
