import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

from epd.errors import ModelError
from epd.models.checkpoint import Checkpoint


def readers_of(folder):
    return Checkpoint("model", folder).readers()


@pytest.mark.parametrize("header_padding", [0, 1, 2])
def test_tensors_are_read_as_safetensors_wrote_them(tmp_path, header_padding):
    """The padding shifts the tensors off their alignment, as some writers do."""
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool
    values = torch.arange(15).view(3, 5)
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4)}
    data = save(tensors, {"format": "pt"})
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * header_padding
    padded = len(header).to_bytes(8, "little") + header + data[end:]
    (tmp_path / "model.safetensors").write_bytes(padded)
    read = {name: reader() for name, reader in readers_of(tmp_path).items()}
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)


def test_a_dtype_that_we_lack_is_named_only_if_it_is_read(tmp_path):
    tensors = {"odd": torch.ones(2, dtype=torch.complex64), "plain": torch.ones(2)}
    save_file(tensors, tmp_path / "model.safetensors")
    readers = readers_of(tmp_path)
    assert readers["plain"]().tolist() == [1, 1]
    with pytest.raises(ModelError, match="odd is stored as C64"):
        readers["odd"]()


def test_reading_a_tensor_does_not_go_back_to_the_header(tmp_path):
    """An expert model has thousands of tensors, so that would make loading quadratic."""
    save_file({"weight": torch.ones(2)}, path := tmp_path / "model.safetensors")
    readers = readers_of(tmp_path)
    with path.open("r+b") as file:
        file.write(json.dumps("no longer a header").encode())
    assert readers["weight"]().tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_dropped_tensor_no_longer_maps_its_file_and_never_changes_it(tmp_path):
    save_file({"weight": torch.ones(2)}, path := tmp_path / "model.safetensors")
    read, maps = readers_of(tmp_path)["weight"], Path("/proc/self/maps").read_text
    tensor = read().zero_()
    assert str(path) in maps()
    del tensor
    assert str(path) not in maps()
    assert read().tolist() == [1, 1]
