"""Quantised weights stay small in memory."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import quantize
from tests.support.process import ROOT
from tests.support.quantize import Awq, CompressedTensors, Fp8, Gptq, fp8, ints
from tests.support.tiny import write_text_only

LAYERS = 14  # so that even four bits fill over 50 MB, and a huge page more or less does not count
RECIPES = {
    "fp8 by block": Fp8(fp8("block", block_structure=[128, 128])),
    "int8 by channel": CompressedTensors(ints(8), format="int-quantized"),
    "four bits in groups of 32": CompressedTensors(ints(4, 32)),
    "four bits in groups of 32, with zeros": Awq(ints(4, 32, zeros=True)),
    "four bits with activation order": Gptq(ints(4, 128), ordered=True),
}


def repeat_the_layer(folder):
    tensors = load_file(folder / "model.safetensors")
    copies = {
        name.replace("layers.0.", f"layers.{index}."): tensor.clone()
        for name, tensor in tensors.items()
        for index in range(LAYERS)
    }
    save_file(copies, folder / "model.safetensors")
    config = quantize.read_config(folder) | {"num_hidden_layers": LAYERS}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's malloc_trim")
def test_resident_weights_are_at_most_115_percent_of_their_files(tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 1536, "num_attention_heads": 8}
    source = tmp_path / "source"
    write_text_only(source, transformers.LlamaConfig, num_hidden_layers=1, **shape)
    folders = [tmp_path / name for name in RECIPES]
    for folder, recipe in zip(folders, RECIPES.values(), strict=True):
        quantize.write_quantized(source, folder, recipe, only="model.layers", dtype=torch.bfloat16)
        repeat_the_layer(folder)

    command = [sys.executable, "-m", "tests.support.resident", *folders]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    ratios = {
        folder.name: round(int(resident) / (folder / "model.safetensors").stat().st_size, 3)
        for folder, resident in zip(folders, output.split(), strict=True)
    }
    print(ratios)
    assert all(0.9 < ratio <= 1.15 for ratio in ratios.values()), ratios
