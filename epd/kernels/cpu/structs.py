"""The structs of kernels.h and layers.c, and the library that takes them."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from epd.kernels.cpu.build import load_library


def _fields(pointers: str, integers: str = "") -> list[tuple[str, type]]:
    kinds = {pointers: c_void_p, integers: c_int64}
    return [(name, kind) for names, kind in kinds.items() for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _fields("weight scale bias", "inputs outputs activation")


class Pool(ctypes.Structure):
    _fields_ = _fields("kv", "block_stride head_stride heads kv_heads head_dim")


class Batch(ctypes.Structure):
    _fields_ = _fields("cos sin tables owners indices", "rows table_width")


class Layer(ctypes.Structure):
    _fields_ = _fields("attention_norm head_gains mlp_norm qkv out gated down")


def variant_flags(dtype: torch.dtype, int8: bool) -> list[str]:
    store = f"-DSTORE_{str(dtype).removeprefix('torch.').upper()}"
    return [store, "-fopenmp", *["-DWEIGHTS_INT8"] * int8]


def load_kernels(dtype: torch.dtype, int8: bool, arch: str) -> ctypes.CDLL:
    flags = variant_flags(dtype, int8)
    c = load_library(["attention.c", "flash.c", "layers.c", "linear.c"], flags, arch)
    pointer, size = c_void_p, c_int64
    c.linear.argtypes = [*[pointer] * 4, size, c_int]
    c.rms_norm.argtypes = [*[pointer] * 3, size, size, c_float, c_int]
    c.paged_attention.argtypes = [*[pointer] * 4, c_int]
    c.vision_attention.argtypes = [*[pointer] * 5, size, size, size, c_int]
    c.run_layers.argtypes = [pointer, size, pointer, size, pointer, pointer, c_float, c_int]
    return c


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError("the native kernels take contiguous float32 tensors")
    return tensor.data_ptr()
