"""The structs of the C files, and the library that takes them."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from epd.kernels.cpu.build import load_library


def _fields(pointers: str, integers: str = "", floats: str = "") -> list[tuple[str, type]]:
    kinds = (pointers, c_void_p), (integers, c_int64), (floats, c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Cache(ctypes.Structure):
    _fields_ = _fields(
        "pool tables owners indices last_visible",
        "block_stride head_stride layer_stride heads table_width",
    )


class Step(ctypes.Structure):
    _fields_ = _fields("buffers caches", "rows")


class Op(ctypes.Structure):
    _fields_ = _fields("run arguments", "in0 in1 in2 out width cache layer")


class Matrix(ctypes.Structure):
    _fields_ = _fields("weight scale bias", "inputs outputs activation gated")


class ProductOp(ctypes.Structure):
    _fields_ = _fields("matrix next gain", "", "eps")


class NormOp(ctypes.Structure):
    _fields_ = _fields("gain", "gain_width", "eps")


class AttentionOp(ctypes.Structure):
    _fields_ = _fields(
        "gains", "normed_heads head_dim rotary_half window bidirectional stores", "eps scale"
    )


def variant_flags(dtype: torch.dtype, int8: bool) -> list[str]:
    store = f"-DSTORE_{str(dtype).removeprefix('torch.').upper()}"
    return [store, "-fopenmp", *["-DWEIGHTS_INT8"] * int8]


def load_kernels(dtype: torch.dtype, int8: bool, arch: str) -> ctypes.CDLL:
    flags = variant_flags(dtype, int8)
    c = load_library(["attention.c", "flash.c", "linear.c", "program.c"], flags, arch)
    pointer, size = c_void_p, c_int64
    c.linear.argtypes = [*[pointer] * 4, size, c_int]
    c.rms_norm.argtypes = [*[pointer] * 3, size, size, c_float, c_int]
    c.vision_attention.argtypes = [*[pointer] * 5, size, size, size, c_int]
    c.run_program.argtypes = [pointer, size, pointer, size, c_int]
    c.scratch_bytes.argtypes, c.scratch_bytes.restype = [size], size
    return c


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError("the native kernels take contiguous float32 tensors")
    return tensor.data_ptr()
