"""Call the C kernels on torch tensors."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.native.build import load_library
from epd.kernels.reference import Activation, Kernels, Linear, Rotation


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "bias")),
        *((name, c_int64) for name in ("inputs", "outputs", "gated")),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        ("kv", c_void_p),
        *((n, c_int64) for n in ("block_stride", "head_stride", "heads", "kv_heads", "head_dim")),
    )


class NativeKernels(Kernels):
    """Activations are float32. A shape that the C code does not cover takes the reference."""

    name = "native"

    def __init__(self, dtype: torch.dtype, arch: str = "native") -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.compute = torch.float32
        stored = f"-DSTORE_{str(dtype).removeprefix('torch.').upper()}"
        self._c = c = load_library(["attention.c", "linear.c"], [stored, "-fopenmp"], arch)
        c.linear.argtypes = [*[c_void_p] * 4, c_int64, c_int]
        c.rms_norm.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_float, c_int]
        c.paged_attention.argtypes = [
            *[c_void_p] * 5, c_int64, c_void_p, c_int64, c_void_p, c_void_p, c_int
        ]  # fmt: skip
        self._lanes: int = c.panel_width()
        self._depth: int = c.panel_depth()
        self._tile: int = c.tile_panels() * self._lanes

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if activation != "none" or weight.shape[1] % self._depth:
            return super().linear(weight, bias, activation)
        bias = None if bias is None else self._pad(self.place(bias)[:, None])
        return _PackedLinear(self._c, self._panels(weight), bias, weight.shape, gated=False)

    def gated_linear(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Linear:
        if bias is not None or gate.shape[1] % self._depth:
            return super().gated_linear(gate, up, bias)
        panels = torch.stack([self._panels(gate), self._panels(up)], dim=1).contiguous()
        return _PackedLinear(self._c, panels, None, gate.shape, gated=True)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width = x.shape[-1]
        y = torch.empty_like(x)
        self._c.rms_norm(
            _address(x), _address(weight), y.data_ptr(), x.numel() // width, width, eps,
            torch.get_num_threads(),
        )  # fmt: skip
        return y

    def paged_attention(
        self, qkv: Tensor, rotation: Rotation, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = kv.shape
        if head_dim % self._lanes:
            return super().paged_attention(qkv, rotation, kv, batch)
        rows, width = qkv.shape
        heads = width // head_dim - 2 * kv_heads
        layer = _Layer(kv.data_ptr(), *kv.stride()[:2], heads, kv_heads, head_dim)
        out = qkv.new_empty(rows, heads * head_dim)
        self._c.paged_attention(
            ctypes.addressof(layer), _address(qkv), _address(rotation.cos), _address(rotation.sin),
            out.data_ptr(), rows, batch.tables.data_ptr(), batch.tables.shape[1],
            batch.owners.data_ptr(), batch.indices.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return out

    def _pad(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, 0, -len(rows) % self._tile))

    def _panels(self, weight: Tensor) -> Tensor:
        """[out, in] as [panel, in / depth, lanes, depth], padded to whole tiles."""
        rows = self._pad(weight.to(self.dtype)).contiguous()
        panels = rows.view(-1, self._lanes, weight.shape[1] // self._depth, self._depth)
        return panels.transpose(1, 2).contiguous()


class _PackedLinear:
    def __init__(
        self, c: ctypes.CDLL, panels: Tensor, bias: Tensor | None, shape: torch.Size, gated: bool
    ) -> None:
        self._linear = c.linear
        self._memory = panels, bias  # what the matrix points to
        self._outputs, self._inputs = shape
        bias_address = None if bias is None else bias.data_ptr()
        self._matrix = _Matrix(panels.data_ptr(), bias_address, self._inputs, self._outputs, gated)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"rows of {inputs} values cannot meet {self._inputs} inputs")
        y = x.new_empty(rows, self._outputs)
        if self._linear(
            ctypes.addressof(self._matrix), _address(x),
            None if residual is None else _address(residual), y.data_ptr(), rows,
            torch.get_num_threads(),
        ):  # fmt: skip
            raise MemoryError(f"no memory for a product of {rows} rows")
        return y


def _address(tensor: Tensor) -> int:
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError("the native kernels take contiguous float32 tensors")
    return tensor.data_ptr()
