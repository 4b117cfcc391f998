"""What transformers makes of a request."""

import base64
import io
import json
import sys
from dataclasses import dataclass
from importlib import import_module
from unittest import mock

import torch
import transformers
from PIL import Image

from tests.support.tiny import auto_class
from tests.support.tiny_gemma import gemma_processor


@dataclass(frozen=True)
class Answer:
    prompt_token_ids: list[int]
    token_ids: list[int]


_PROCESSORS = {
    "smolvlm": ("SmolVLM", "SmolVLM", "SmolVLM"),
    "qwen2_vl": ("Qwen2VL", "Qwen2VL", "Qwen2VL"),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", "Qwen2VL"),
    "qwen3_vl": ("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_vl_moe": ("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_5": ("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_5_moe": ("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "llava_next": ("LlavaNext", "LlavaNext", None),
    "mistral3": ("Pixtral", "Pixtral", None),
    "lighton_ocr": ("LightOnOcr", "Pixtral", None),
    "paddleocr_vl": ("PaddleOCRVL", "PaddleOCRVL", None),
}
_LAYOUT_KEYS = (
    "image_seq_len",
    "patch_size",
    "spatial_merge_size",
    "vision_feature_select_strategy",
    "num_additional_image_tokens",
)


def _pixtral():
    """The processor imports a function from a module that needs torchvision. PIL's has it too."""
    package = "transformers.models.pixtral"
    pil = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pil)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def load_processor(model, with_video=False):
    """With the PIL image processor. The video processor needs torchvision."""
    config = transformers.AutoConfig.from_pretrained(model)
    if config.model_type.startswith("gemma"):
        return gemma_processor(model, config.model_type, with_video)
    if config.model_type not in _PROCESSORS:
        return transformers.AutoProcessor.from_pretrained(model)
    whole, image, video = _PROCESSORS[config.model_type]
    cls = _pixtral() if whole == "Pixtral" else getattr(transformers, f"{whole}Processor")
    settings, _ = cls.get_processor_dict(model)
    parts = [
        getattr(transformers, f"{image}ImageProcessorPil").from_pretrained(model),
        transformers.AutoTokenizer.from_pretrained(model),
    ]
    if video:
        parts.append(
            getattr(transformers, f"{video}VideoProcessor").from_pretrained(model)
            if with_video
            else None
        )
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        layout = {key: settings[key] for key in _LAYOUT_KEYS if key in settings}
        return cls(*parts, chat_template=settings["chat_template"], **layout)


def _text_of(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class Oracle:
    def __init__(self, model, dtype=torch.float32):
        kind = auto_class(transformers.AutoConfig.from_pretrained(model))
        self.model = kind.from_pretrained(model, dtype=dtype)
        if kind is transformers.AutoModelForCausalLM:
            self.processor, self.tokenizer = None, transformers.AutoTokenizer.from_pretrained(model)
        else:
            self.processor = load_processor(model)
            self.tokenizer = self.processor.tokenizer
        self._answers = {}

    def inputs(self, messages, **options):
        """`messages` are in OpenAI's form. All their images must have one `detail`."""
        if not self.processor:
            turns = [turn | {"content": _text_of(turn["content"])} for turn in messages]
            return self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt"
            )
        conversation, urls = [], []
        for message in messages:
            parts = message["content"]
            parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
            urls += [part["image_url"] for part in parts if part["type"] == "image_url"]
            content = [part if part["type"] == "text" else {"type": "image"} for part in parts]
            conversation.append({"role": message["role"], "content": content})
        text = self.tokenizer.apply_chat_template(
            conversation,
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        started = text.startswith(self.tokenizer.bos_token or "\0")
        if not urls:
            return self.tokenizer([text], add_special_tokens=not started, return_tensors="pt")
        options |= {"add_special_tokens": False} if started else {}  # as apply_chat_template does
        files = [io.BytesIO(base64.b64decode(url["url"].partition(",")[2])) for url in urls]
        options |= {"do_image_splitting": False} if urls[0].get("detail") == "low" else {}
        images = [[Image.open(file).convert("RGB") for file in files]]
        return self.processor(text=[text], images=images, return_tensors="pt", **options)

    def generate(self, inputs, tokens, **options):
        """Greedy, and on past any end token, as with `ignore_eos`."""
        return self._generate(inputs, tokens, **options)[:, inputs["input_ids"].shape[1] :].tolist()

    def greedy(self, messages, tokens=32):
        return self._scored(messages, tokens)[0]

    def logprobs(self, messages, tokens=32):
        """Of the tokens that `greedy` gives."""
        return self._scored(messages, tokens)[1]

    def _generate(self, inputs, tokens, **options):
        greedy = {"do_sample": False, "use_cache": True, "eos_token_id": None}
        return self.model.generate(**inputs, max_new_tokens=tokens, **greedy, **options)

    def _scored(self, messages, tokens):
        key = json.dumps([messages, tokens])
        if key not in self._answers:
            inputs = self.inputs(messages)
            prompt = inputs["input_ids"][0].tolist()
            output = self._generate(
                inputs, tokens, output_logits=True, return_dict_in_generate=True
            )
            generated = output.sequences[0, len(prompt) :]
            logprobs = torch.cat(output.logits).log_softmax(dim=-1).gather(1, generated[:, None])
            self._answers[key] = Answer(prompt, generated.tolist()), logprobs[:, 0].tolist()
        return self._answers[key]
