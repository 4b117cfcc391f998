"""AutoGPTQ's and GPTQModel's layout: a word holds neighbouring inputs of one output."""

from typing import TYPE_CHECKING

from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.quantization.scheme import Scheme, group_block, one_of

if TYPE_CHECKING:
    from epd.kernels.quantized import Quantized


class Gptq(Scheme):
    names = "gptq", "gptq_marlin", "moe_wna16"
    scales = ("scales",)
    tensors = "qweight", "qzeros", "scales", "g_idx"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings = settings.with_defaults(
            format="gptq", pack_dtype="int32", group_size=-1, is_marlin_format=False, dynamic={}
        )
        layout = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self._zeros_less_one = one_of(settings, layout, "gptq", "gptq_v2") == "gptq"
        one_of(settings, "is_marlin_format", False)
        one_of(settings, "pack_dtype", "int32")
        settings.allow_only("adapter")
        # `dynamic` has other settings for the modules that match a pattern.
        dynamic = settings.section("dynamic").with_defaults()
        overrides = [dynamic.section(p).with_defaults(**settings) for p in dynamic if dynamic[p]]
        self._bits = {one_of(each, "bits", 4, 8) for each in (settings, *overrides)}
        self.blocks = [group_block(each) for each in (settings, *overrides)]
        self._may_be_symmetric = any(each.get("sym", True) for each in (settings, *overrides))

    def read(self, module: Weights, outputs: int, inputs: int) -> "Quantized":
        from epd.kernels.quantized import Quantized
        from epd.models.quantization import words
        from epd.models.quantization.activation_order import sort_by_group

        bits = words.bits_of(module, "qweight", 0, inputs, self._bits)
        block = self.block_of(module, "scales", outputs, inputs, transposed=True)
        _, groups = block.grid(outputs, inputs)
        packed = module.read_as(["int32"], "qweight", words.words_for(inputs, bits), outputs)
        packed_zeros = module.read_as(["int32"], "qzeros", groups, words.words_for(outputs, bits))
        zeros = (words.unpack(packed_zeros, bits, outputs).T + self._zeros_less_one) & (2**bits - 1)
        # A symmetric module's zero is the middle level, whichever single value it has stored. Some
        # checkpoints have the zeros of `gptq_v2` and say `gptq`, and vLLM never reads them.
        expected = zeros[0, 0] if self._may_be_symmetric else 2 ** (bits - 1)
        is_symmetric = bool((zeros == expected).all())
        weight = Quantized(
            words.packed_values(packed.T, bits, inputs),
            module.read("scales", groups, outputs).T,
            inputs,
            block.group_size(inputs),
            None if is_symmetric else words.signed_if_bytes(zeros, bits),
        )
        return sort_by_group(weight, module, "g_idx")
