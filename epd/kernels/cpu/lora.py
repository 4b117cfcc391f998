"""The `Lora` operation in the form that lora.c takes."""

import ctypes

from epd.kernels.cpu.matrix import FUSED
from epd.kernels.ops import Lora

_SIZES = "parts", "slots", "max_rank", "inputs", "activation", "gated"


class LoraOp(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "ranks")),
        ("starts", ctypes.POINTER(ctypes.c_int64)),
        *((name, ctypes.c_int64) for name in _SIZES),
    )


def lora_arguments(op: Lora) -> LoraOp:
    w = op.weights
    pointers = (tensor.data_ptr() for tensor in (w.a, w.b, w.ranks))
    starts = (ctypes.c_int64 * len(w.starts))(*w.starts)  # the struct keeps it alive
    return LoraOp(*pointers, starts, *w.a.shape, FUSED[op.activation], op.gated)
