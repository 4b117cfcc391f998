"""The seeded model, and the requests that epd, transformers and vLLM all get."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers

from epd.models.checkpoint import Checkpoint
from epd.models.recipe import CLIP_STATISTICS
from epd.models.registry import family_class
from epd.protocol.prompt import MediaItem, Prompt, Span
from epd.protocol.sampling import Sampling
from tests.support import templates
from tests.support.relay import Ask
from tests.support.tiny import byte_tokenizer

PATCH = 14
UNIT = 2 * PATCH  # pixels a token, each way
_MARKERS = ["vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end"]
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD, _, END = range(256, 262)


@dataclass(frozen=True)
class Scale:
    """The defaults are Qwen2.5-VL-7B's shape."""

    layers: int = 28
    width: int = 3584
    mlp_width: int = 18944
    heads: int = 28
    kv_heads: int = 4
    vocabulary: int = 152064
    vision_layers: int = 32
    vision_width: int = 1280
    vision_mlp_width: int = 3420
    vision_heads: int = 16
    full_attention: tuple[int, ...] = (7, 15, 23, 31)

    step_tokens: int = 4096
    image_side: int = 32  # in tokens
    streams: int = 64
    stream_prompt: int = 128
    stream_answer: int = 256
    answer: int = 32
    product_side: int = 8192
    copy_bytes: int = 2 << 30


TINY = Scale(
    *(2, 112, 96, 7, 1, 300, 2, 32, 44, 2, (1,)),
    step_tokens=48,
    image_side=3,
    streams=3,
    stream_prompt=9,
    stream_answer=6,
    answer=4,
    product_side=64,
    copy_bytes=1 << 16,
)


@dataclass(frozen=True)
class Workload:
    scale: Scale
    folder: Path
    device: torch.device
    dtype: torch.dtype

    def family(self):
        checkpoint = Checkpoint("the seeded model", self.folder)
        return family_class(checkpoint)(checkpoint)

    def write_model(self):
        torch.manual_seed(0)
        with self.device, torch.no_grad():
            model = transformers.AutoModelForImageTextToText.from_config(
                self._config(), dtype=self.dtype
            )
            for name, weight in model.named_parameters():  # each layer keeps its input's size
                if weight.dim() == 1:
                    weight.normal_(float(name.endswith("weight")), 0.1)
                else:
                    weight.normal_(0, 1 if "embed_tokens" in name else weight[0].numel() ** -0.5)
        model.generation_config.eos_token_id = END
        model.save_pretrained(self.folder)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer([f"<|{name}|>" for name in _MARKERS]),
            chat_template=templates.QWEN2,
            eos_token="<|im_end|>",
        ).save_pretrained(self.folder)
        (self.folder / "preprocessor_config.json").write_text(json.dumps(self._processor()))

    def text(self, seed, length, answer, **settings):
        ids = np.random.default_rng(seed).integers(0, 256, length).tolist()
        return Ask(Prompt(tuple(ids)), Sampling(max_tokens=answer, temperature=0, **settings))

    def image(self, seed, rows, columns, answer, **settings):
        """Squares of random colour, at a size that needs no resizing, and then some text.

        No token comes before it: a split prefill would run that ahead, in a step of its own.
        """
        ask, name, count = self.text(seed, 9, answer, **settings), f"image {seed}", rows * columns
        cells = np.random.default_rng(seed).integers(0, 256, (1, 4 * rows, 4 * columns, 3), "uint8")
        ids = *[IMAGE_PAD] * count, VISION_END, *ask.prompt.token_ids
        item = MediaItem(name, (1, rows, columns), (count,), (Span(0, count),))
        pixels = cells.repeat(UNIT // 4, axis=1).repeat(UNIT // 4, axis=2)
        return Ask(Prompt(ids, (item,)), ask.sampling, {name: pixels})

    def questions(self, salt=""):
        """Two images, a prompt of more than one step and a short one. A salt avoids the cache."""
        scale, side = self.scale, self.scale.image_side
        asks = [
            self.image(1, side, side + 3, scale.answer, logprobs=0),
            self.image(2, 2, 5, scale.answer, logprobs=0),
            self.text(3, scale.step_tokens + 37, scale.answer, logprobs=0),
            self.text(4, 5, scale.answer, logprobs=0),
        ]
        return [replace(ask, prompt=replace(ask.prompt, cache_salt=salt)) for ask in asks]

    def streams(self, count, seed):
        scale = self.scale
        return [self.text(seed + n, scale.stream_prompt, scale.stream_answer) for n in range(count)]

    def _processor(self):
        """transformers needs Pillow to write this file, and a bare machine has no Pillow."""
        most = 4 * (self.scale.image_side * UNIT) ** 2
        return {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": PATCH,
            "merge_size": 2,
            "temporal_patch_size": 2,
            "size": {"shortest_edge": 4 * UNIT**2, "longest_edge": most},
            **CLIP_STATISTICS,
        }

    def _config(self):
        scale = self.scale
        pairs = scale.width // scale.heads // 2
        sections = [pairs // 4, pairs * 3 // 8, pairs * 3 // 8]
        return transformers.Qwen2_5_VLConfig(
            text_config={
                "vocab_size": scale.vocabulary,
                "hidden_size": scale.width,
                "intermediate_size": scale.mlp_width,
                "num_hidden_layers": scale.layers,
                "num_attention_heads": scale.heads,
                "num_key_value_heads": scale.kv_heads,
                "max_position_embeddings": 128000,
                "rms_norm_eps": 1e-6,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e6,
                    "mrope_section": sections,
                },
                "bos_token_id": None,
                "eos_token_id": END,
            },
            vision_config={
                "depth": scale.vision_layers,
                "hidden_size": scale.vision_width,
                "intermediate_size": scale.vision_mlp_width,
                "num_heads": scale.vision_heads,
                "out_hidden_size": scale.width,
                "fullatt_block_indexes": list(scale.full_attention),
                "tokens_per_second": 2,
            },
            vision_start_token_id=VISION_START,
            vision_end_token_id=VISION_END,
            image_token_id=IMAGE_PAD,
            video_token_id=VIDEO_PAD,
            tie_word_embeddings=False,
        )
