"""Map the tensors of a safetensors file, one at a time.

Each tensor gets a mapping of its own, whose pages leave the process when the tensor is dropped.
The safetensors library would parse the header again for each such mapping, and the header of an
expert model names thousands of tensors.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epd.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

_LENGTH_BYTES = 8  # a file starts with the length of its header
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


def tensor_readers(path: Path) -> dict[str, Callable[[], "Tensor"]]:
    """A function for each tensor's name. `Checkpoint.weight_files` has validated the header."""
    header, data_start = _header(path)
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        readers[name] = partial(_map, path, name, entry["dtype"], entry["shape"], start, end)
    return readers


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: tuple(entry["shape"]) for name, entry in _header(path)[0].items()}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def _map(path: Path, name: str, kind: str, shape: list[int], start: int, end: int) -> "Tensor":
    import torch

    if kind not in _DTYPES:
        raise ModelError(f"{path}: {name} is stored as {kind}, which epd does not support.")
    dtype = getattr(torch, _DTYPES[kind])
    data = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8)[start:]
    if start % dtype.itemsize:  # the format allows that, and a view in torch does not
        data = data.clone()
    return data.view(dtype).view(shape)
