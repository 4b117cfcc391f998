"""The defaults and the shipped configs fit their cards, by the arithmetic of published shapes."""

import json
import logging
import stat

import pytest
import torch
import transformers

from epd.cluster.cards import Card, local_cards
from epd.cluster.gpu_defaults import with_gpu_defaults
from epd.cluster.placement import DemandTable, pack
from epd.config import Config
from epd.config_file import load_config
from epd.errors import ConfigError
from epd.kernels.rounding import to_four_bits
from epd.layers.weights import Weights
from epd.models.checkpoint import Checkpoint
from epd.models.registry import family_class
from epd.protocol.media import MediaOptions
from epd.worker.budget import Memory, room_for_kv
from epd.worker.footprint import (
    CONTEXT_BYTES,
    PROBE_BYTES,
    TOWER_BATCH_TOKENS,
    encoder_cache_bytes,
    footprint,
)
from epd.worker.profiling import largest_batch
from tests.support.allocator import CachingAllocator
from tests.support.gpu import launches
from tests.support.process import ROOT
from tests.support.tiny import auto_class

pytestmark = pytest.mark.slow

GIB = 1 << 30
A10, RTX_4090, L40S, H100 = (Card(mib << 20) for mib in (23028, 24564, 46068, 81559))
QWEN2_5_VL_7B = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128000,
    "tie_word_embeddings": False,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}


@pytest.fixture(scope="module")
def qwen_7b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text(json.dumps(QWEN2_5_VL_7B))
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 12845056}')
    family = family_class(checkpoint := Checkpoint("model", folder))(checkpoint)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        weights = auto_class(config).from_config(config).named_parameters()
    family.weight_shapes = {name: tuple(weight.shape) for name, weight in weights}
    return family


def chosen(family, card, gpus=1, **settings):
    return with_gpu_defaults(Config(**settings), family, gpus, lambda: card)


def long_requests(family, config, card, gpus):
    """How many requests of 32K tokens each role has room for, as a worker would size its pool."""
    demands = DemandTable(config, gpus).of_all(config.replicas)
    assert sum(bundle.size["GPU"] for bundle in pack(demands)) == gpus * 10_000
    room = {}
    for demand in demands:
        needs = footprint(family, config, demand.role)
        memory = Memory(card.nbytes, needs.weights, demand.num_gpus, needs.other)
        nbytes = room_for_kv(config, demand.role, memory)
        room |= {demand.role: nbytes // needs.sequence} if needs.sequence else {}
    return room


def test_the_footprint_has_the_published_sizes(qwen_7b):
    whole, decoder = (footprint(qwen_7b, Config(), role) for role in ("EPD", "D"))
    assert (whole.weights, decoder.weights) == (2 * 8_292_166_656, 2 * 7_615_616_512)
    assert decoder.sequence == 32_768 * 28 * 2 * 4 * 128 * 2


@pytest.mark.parametrize(
    ("card", "gpus", "topology", "reason"),
    [
        (H100, 1, "1E1P1D", "1 GPU of 80 GiB. --topology"),
        (L40S, 1, "1E1PD", "45 GiB: 1E1P1D would need 5"),
        (RTX_4090, 1, "1EPD", "and 1E1PD would need 3"),
        (Card(H100.nbytes, can_be_shared=False), 1, "1EPD", "would need MPS"),
        (L40S, 2, "1E1P1D", "2 GPUs"),
        (RTX_4090, 2, "1E1PD", "1EP1D would need"),
    ],
)
def test_the_default_is_the_best_that_fits(qwen_7b, caplog, card, gpus, topology, reason):
    with caplog.at_level(logging.INFO, "epd"):
        config = chosen(qwen_7b, card, gpus)
    assert (config.topology, config.max_num_seqs) == (topology, 256)
    assert reason in caplog.text
    assert min(long_requests(qwen_7b, config, card, gpus).values()) >= 1


def test_a_split_on_80_gb_keeps_the_models_whole_context(qwen_7b):
    room = long_requests(qwen_7b, chosen(qwen_7b, H100), H100, 1)
    assert min(room.values()) * 32_768 >= 128_000


class _MetaWeights(Weights):
    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_the_encoders_default_share_holds_what_torch_reserves_for_the_largest_image(qwen_7b):
    """A worker measures reserved memory, which is more than that of the tensors alive at once."""
    from tests.support.interpreter import TritonKernels

    meta = torch.device("meta")
    tower = qwen_7b.load_tower(_MetaWeights("", {}), TritonKernels(meta, torch.bfloat16))
    del tower.blocks[3:]  # the later layers reuse these layers' memory
    with launches(lambda *_: None), CachingAllocator() as allocator:
        largest_batch(qwen_7b, MediaOptions(), tower, TOWER_BATCH_TOKENS, meta)
    assert allocator.reserved > 2.5 * GIB
    for card in L40S, H100:
        config = chosen(qwen_7b, card)
        weights = int(1.1 * footprint(qwen_7b, config, "E").weights)  # they leave gaps too
        used = weights + encoder_cache_bytes(qwen_7b, config, 2) + PROBE_BYTES
        share = config.roles["E"].num_gpus
        memory = Memory(card.nbytes, used, share, allocator.reserved + CONTEXT_BYTES)
        assert room_for_kv(config, "E", memory) > 0


def test_what_the_user_chose_is_kept(qwen_7b):
    config = chosen(qwen_7b, A10, topology="1E1P1D", max_num_seqs=64)
    assert (config.topology, config.roles, config.max_num_seqs) == ("1E1P1D", {}, 64)
    assert chosen(qwen_7b, H100, gpus=0).max_num_seqs == 64
    assert chosen(qwen_7b, H100, roles={"D": {"num_gpus": 0}}).max_num_seqs == 64
    assert chosen(qwen_7b, None).topology == "1E1P1D"


def test_weights_beyond_the_card_are_refused_before_they_load(qwen_7b):
    with pytest.raises(ConfigError, match=r"take 15 GiB.* has 12 GiB.*--tensor-parallel-size 2"):
        chosen(qwen_7b, Card(12 * GIB))


def test_int4_counts_the_layers_as_they_are_rounded(qwen_7b):
    rounded = to_four_bits(torch.ones(1, 3584))
    nbytes = rounded.values.nbytes + rounded.scales.nbytes + rounded.zeros.nbytes
    layers, embeddings = 6_525_288_448, 2 * 152064 * 3584
    weights = footprint(qwen_7b, Config(quantization="int4"), "D").weights
    assert weights == pytest.approx(layers * nbytes / 3584 + 2 * embeddings, rel=1e-3)
    assert chosen(qwen_7b, Card(15 * GIB), quantization="int4").topology == "1EPD"


def test_int4_saves_a_narrow_decoder_only_its_gate_and_up_projections(models):
    model = (family := models("qwen3").family).decoder
    plain, int4 = (footprint(family, Config(quantization=q), "D").weights for q in (None, "int4"))
    inner = json.loads((family.checkpoint.folder / "config.json").read_text())["intermediate_size"]
    rounded = 2 * inner * model.width * len(model.layers)
    assert plain - int4 == pytest.approx(rounded * (2 - 0.5 - 3 / 32), abs=1)


@pytest.mark.parametrize(
    ("name", "card", "gpus", "decoding"),
    [("gpu-24gb", A10, 1, 1), ("gpu-80gb", H100, 1, 12), ("eight-gpus", H100, 8, 60)],
)
def test_a_shipped_config_fits_its_cards(qwen_7b, name, card, gpus, decoding):
    asked = load_config(ROOT / f"configs/{name}.yaml")
    assert asked.model == "Qwen/Qwen2.5-VL-7B-Instruct"
    config = with_gpu_defaults(asked, qwen_7b, gpus, lambda: card)
    room = long_requests(qwen_7b, config, card, gpus)
    assert all(count >= (decoding if "D" in role else 1) for role, count in room.items())


@pytest.mark.parametrize(
    ("settings", "share", "advice", "advised"),
    [
        ({}, 0.2, "num_gpus to 0.23", ({}, 0.23)),
        ({"kv_cache_bytes": "30GiB"}, 0.5, "to 21375MiB", ({"kv_cache_bytes": "21375MiB"}, 0.5)),
        (
            {"gpu_memory_utilization": 0.1},
            1,
            "utilization to 0.21",
            ({"gpu_memory_utilization": 0.21}, 1),
        ),
    ],
)
def test_a_budget_that_is_too_small_names_a_value_that_fits(settings, share, advice, advised):
    def room(settings, share):
        return room_for_kv(Config(**settings), "D", Memory(80 * GIB, 15 * GIB, share))

    with pytest.raises(ConfigError, match=advice):
        room(settings, share)
    assert room(*advised) >= GIB


def test_cards_are_read_from_the_driver_and_mps_from_its_pipe(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert local_cards() == []
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho '81559, Default'\necho '23028, Exclusive_Process'\n")
    script.chmod(stat.S_IRWXU)
    assert local_cards() == [H100, Card(A10.nbytes, can_be_shared=False)]
    (tmp_path / "control").touch()
    assert local_cards() == [H100, A10]
