"""The structs of the C files, and the library that takes them."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from epd.kernels.cpu.build import load_library

SOURCES = (
    "attention.c",
    "delta_rule.c",
    "experts.c",
    "flash.c",
    "flash_integer.c",
    "integer.c",
    "linear.c",
    "lora.c",
    "program.c",
    "quantized.c",
    "round_inputs.c",
    "round_weights.c",
    "stretch.c",
)


def _fields(pointers: str, integers: str = "", floats: str = "") -> list[tuple[str, type]]:
    kinds = (pointers, c_void_p), (integers, c_int64), (floats, c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Cache(ctypes.Structure):
    _fields_ = _fields(
        "pool tables owners indices last_visible",
        "block_stride head_stride layer_stride heads table_width",
    )


class Step(ctypes.Structure):
    _fields_ = _fields("buffers caches workspace", "rows")


class Op(ctypes.Structure):
    _fields_ = _fields("run arguments", "in0 in1 in2 out width cache layer")


class Quantization(ctypes.Structure):
    _fields_ = _fields(
        "scales zeros order",
        "format scale_type depth groups span spans_in_group tile_bytes",
    )


class Matrix(ctypes.Structure):
    _fields_ = _fields(
        "weight scale bias quantization span_scales factors",
        "inputs outputs activation gated integers",
    )


class ProductOp(ctypes.Structure):
    _fields_ = _fields("matrix next gain", "", "eps")


class NormOp(ctypes.Structure):
    _fields_ = _fields("gain", "gain_width", "eps")


class AttentionOp(ctypes.Structure):
    _fields_ = _fields(
        "gains", "normed_heads head_dim rotary_half window bidirectional stores", "eps scale"
    )


class DeltaRuleOp(ctypes.Structure):
    _fields_ = _fields(
        "conv decay_rate decay_bias gain", "key_heads value_heads key_dim value_dim taps", "eps"
    )


class ExpertsOp(ctypes.Structure):
    _fields_ = _fields("gated down next scales", "experts top_k renormalise")


def variant_flags(dtype: torch.dtype, int8: bool) -> list[str]:
    store = f"-DSTORE_{str(dtype).removeprefix('torch.').upper()}"
    return [store, "-fopenmp", *["-DWEIGHTS_INT8"] * int8]


def load_kernels(dtype: torch.dtype, int8: bool, arch: str) -> ctypes.CDLL:
    c = load_library(SOURCES, variant_flags(dtype, int8), arch)
    pointer, size = c_void_p, c_int64
    c.linear.argtypes = [*[pointer] * 4, size, c_int]
    c.rms_norm.argtypes = [*[pointer] * 3, size, size, c_float, c_int]
    c.vision_attention.argtypes = [*[pointer] * 5, size, size, size, c_int, c_int]
    c.round_rows.argtypes = [pointer, pointer, size, size, size, c_int]
    c.round_copy.argtypes = [pointer, pointer, c_int]
    c.add_squares.argtypes = [pointer, pointer]
    c.read_rows.argtypes = [pointer, pointer, size, pointer, c_int]
    c.run_program.argtypes = [pointer, size, pointer, size, c_int]
    c.scratch_bytes.argtypes, c.scratch_bytes.restype = [size], size
    c.delta_rule_scratch_bytes.argtypes, c.delta_rule_scratch_bytes.restype = [pointer], size
    c.experts_workspace_bytes.argtypes, c.experts_workspace_bytes.restype = [pointer, size], size
    c.attention_workspace_bytes.argtypes, c.attention_workspace_bytes.restype = [size] * 4, size
    c.lora_scratch_bytes.argtypes, c.lora_scratch_bytes.restype = [pointer], size
    return c


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError("the native kernels take contiguous float32 tensors")
    return tensor.data_ptr()
