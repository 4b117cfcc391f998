"""Which family runs which architecture."""

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family
from epd.models.gemma3.family import Gemma3, Gemma3Text
from epd.models.gemma4.family import Gemma4, Gemma4Text, Gemma4Unified, Gemma4UnifiedText
from epd.models.lighton_ocr.family import LightOnOcr
from epd.models.llama.family import Llama
from epd.models.llava_next.family import LlavaNext
from epd.models.mistral3.family import Mistral3
from epd.models.paddleocr_vl.family import PaddleOcrVl
from epd.models.qwen2.family import Qwen2
from epd.models.qwen2_5_vl.family import Qwen25Vl
from epd.models.qwen2_vl.family import Qwen2Vl
from epd.models.qwen3.family import Qwen3
from epd.models.qwen3_5.family import Qwen35, Qwen35Text
from epd.models.qwen3_5_moe.family import Qwen35Moe, Qwen35MoeText
from epd.models.qwen3_moe.family import Qwen3Moe
from epd.models.qwen3_vl.family import Qwen3Vl
from epd.models.qwen3_vl_moe.family import Qwen3VlMoe
from epd.models.smolvlm.family import SmolVlm

FAMILIES: dict[str, type[Family]] = {
    "Idefics3ForConditionalGeneration": SmolVlm,
    "SmolVLMForConditionalGeneration": SmolVlm,
    "Qwen2VLForConditionalGeneration": Qwen2Vl,
    "Qwen2_5_VLForConditionalGeneration": Qwen25Vl,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Moe,
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma3ForCausalLM": Gemma3Text,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4ForCausalLM": Gemma4Text,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified,
    "Gemma4UnifiedForCausalLM": Gemma4UnifiedText,
    "LlavaNextForConditionalGeneration": LlavaNext,
    "Mistral3ForConditionalGeneration": Mistral3,
    "LightOnOCRForConditionalGeneration": LightOnOcr,  # as published
    "LightOnOcrForConditionalGeneration": LightOnOcr,  # as transformers saves it
    "PaddleOCRVLForConditionalGeneration": PaddleOcrVl,
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3_5ForCausalLM": Qwen35Text,
    "Qwen3_5MoeForCausalLM": Qwen35MoeText,
}


def family_class(checkpoint: Checkpoint) -> type[Family]:
    architectures = checkpoint.settings("config.json")["architectures"] or ["unnamed"]
    if architectures[0] not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {architectures[0]}, which epd does not "
            f"support. Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[architectures[0]]
