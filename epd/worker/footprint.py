"""Estimate a rank's GPU memory before anything is loaded, to choose a topology that will fit.

A worker measures what it really takes (`sizing.py`). These figures err on the high side.
"""

import math
from dataclasses import dataclass

from epd.config import Config
from epd.engine.cache.groups import layout_of
from epd.layers.sensitivity import bears_four_bits
from epd.models.family import Family
from epd.models.recipe import Size
from epd.topology import Role

# What torch does not count: the CUDA context, loaded kernels, graphs, and the peers' IPC mappings.
CONTEXT_BYTES = 768 << 20
NCCL_BYTES = 1 << 30
PROBE_BYTES = 64 << 20  # for measuring links
LARGE_IMAGE = Size(4096, 4096)  # no published model takes more pixels
TOWER_BATCH_TOKENS = 2048
USUAL_TOKENS = 32_768  # the longest ordinary request

_LEAST_ENCODER_CACHE_BYTES = 256 << 20
_DECODER_NAMES = "model.language_model.", "lm_head."
_LAYER_NAMES = "model.language_model.layers."
_INT4_BYTES = 0.5 + 3 / 32  # of a weight, with a scale and a zero point for each 32
_UNUSED_NAMES = "mtp.", "model.audio_tower.", "model.embed_audio."
# Values that torch's allocator reserves, which includes freed blocks of the wrong size. For
# Qwen2.5-VL's tower that is 115 a pixel. An encoder's share has no KV pool to give way, so it needs
# a margin. A decoder's MLP is at most about five times as wide as the decoder.
_TOWER_VALUES_PER_PIXEL = 130
_STEP_WIDTHS_PER_TOKEN = 24
_SAMPLING_BYTES_PER_LOGIT = 24


@dataclass(frozen=True, slots=True)
class Footprint:
    weights: int
    other: int  # the CUDA context, the encoder cache and the largest step's activations
    sequence: int  # the KV and state of one ordinary request of the greatest length

    def with_room_for(self, sequences: int) -> int:
        return self.weights + self.other + sequences * self.sequence


def encoder_cache_bytes(family: Family, config: Config, itemsize: int) -> int:
    """By default the cache holds any one request of ordinary length."""
    if not family.has_tower:
        return 0
    needed = _usual_tokens(family, config) * family.decoder.embedding_width * itemsize
    return config.encoder_cache_bytes or max(needed, _LEAST_ENCODER_CACHE_BYTES)


def footprint(family: Family, config: Config, role: Role) -> Footprint:
    """Of the role's rank 0, which holds the most."""
    itemsize, ranks = 4 if config.dtype == "float32" else 2, config.ranks(role)
    tower, decoder = _weight_bytes(family, itemsize, config.quantization == "int4")
    weights = activations = sequence = 0
    other = CONTEXT_BYTES + PROBE_BYTES + NCCL_BYTES * (ranks > 1)
    if role != "D":
        other += encoder_cache_bytes(family, config, itemsize)
    if "E" in role:
        weights += tower
        activations = _largest_batch_pixels(family, config) * _TOWER_VALUES_PER_PIXEL * itemsize
    if role != "E":
        model, tokens = family.decoder, config.step_tokens(on_cpu=False)
        weights += decoder // ranks
        step = tokens * model.width * _STEP_WIDTHS_PER_TOKEN * itemsize
        step += config.max_num_seqs * model.vocab_size * _SAMPLING_BYTES_PER_LOGIT
        activations = max(activations, step)
        sequence = sum(
            layout_of(group).peak(_usual_tokens(family, config), tokens)
            * group.block_bytes(ranks, itemsize)
            for group in model.cache_groups
        )
    if role != "E" and config.kv_cache_bytes:
        other, sequence = other + config.kv_cache_bytes, 0
    return Footprint(weights, other + activations, sequence)


def _usual_tokens(family: Family, config: Config) -> int:
    return min(config.max_model_len or family.decoder.context, USUAL_TOKENS)


def _weight_bytes(family: Family, itemsize: int, int4: bool) -> tuple[int, int]:
    """The tower's and the decoder's."""
    sizes = {name: math.prod(shape) * itemsize for name, shape in family.weight_shapes.items()}
    decoder = sum(n for name, n in sizes.items() if name.startswith(_DECODER_NAMES))
    unused = sum(n for name, n in sizes.items() if name.startswith(_UNUSED_NAMES))
    tower = sum(sizes.values()) - decoder - unused
    if family.quantization:  # it stays packed, so it is about as large as in its files
        files = set(family.checkpoint.weight_files.values())
        decoder = sum(path.stat().st_size for path in files) - (tower + unused) * 2 // itemsize
    elif int4:
        rounded = sum(
            math.prod(shape)
            for name, shape in family.weight_shapes.items()
            if name.startswith(_LAYER_NAMES) and len(shape) > 1 and _is_rounded(family, name)
        )
        decoder -= int(rounded * (itemsize - _INT4_BYTES))
    return tower, decoder


def _is_rounded(family: Family, name: str) -> bool:
    model, is_gated = family.decoder, name.endswith(("gate_proj.weight", "up_proj.weight"))
    return ".experts." in name or bears_four_bits(name, is_gated, model.width, len(model.layers))


def _largest_batch_pixels(family: Family, config: Config) -> int:
    plan = family.plan_image(LARGE_IMAGE, config.mm_processor_kwargs.of("image"), low_detail=False)
    return max(
        math.prod(part.shape[:3]) * max(TOWER_BATCH_TOKENS // tokens, 1)
        for part, tokens in zip(plan.recipe.parts, plan.part_tokens, strict=True)
    )
