"""Which family runs which architecture."""

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family
from epd.models.llama.family import Llama
from epd.models.llava_next.family import LlavaNext
from epd.models.qwen2.family import Qwen2
from epd.models.qwen2_5_vl.family import Qwen25Vl
from epd.models.qwen2_vl.family import Qwen2Vl
from epd.models.qwen3.family import Qwen3
from epd.models.qwen3_vl.family import Qwen3Vl
from epd.models.smolvlm.family import SmolVlm

FAMILIES: dict[str, type[Family]] = {
    "Idefics3ForConditionalGeneration": SmolVlm,
    "SmolVLMForConditionalGeneration": SmolVlm,
    "Qwen2VLForConditionalGeneration": Qwen2Vl,
    "Qwen2_5_VLForConditionalGeneration": Qwen25Vl,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "LlavaNextForConditionalGeneration": LlavaNext,
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}


def family_class(checkpoint: Checkpoint) -> type[Family]:
    architectures = checkpoint.settings("config.json")["architectures"] or ["unnamed"]
    if architectures[0] not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {architectures[0]}, which epd does not "
            f"support. Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[architectures[0]]
