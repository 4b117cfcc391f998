"""Choose the fastest dtype and kernels for a device."""

import logging

import torch

from epd.kernels.native.build import BuildError
from epd.kernels.native.ops import NativeKernels
from epd.kernels.packed import FbgemmKernels, OneDnnKernels, cpu_has_bfloat16, cpu_has_fbgemm
from epd.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def fastest_dtype(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if cpu_has_bfloat16():
        return "bfloat16"
    return "float16" if cpu_has_fbgemm() else "float32"


def tower_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """For products of many rows, which arithmetic bounds: the vendors' libraries do these best."""
    if device.type == "cpu" and cpu_has_fbgemm():
        in_hardware = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16())
        return (OneDnnKernels if in_hardware else FbgemmKernels)(device, dtype)
    return Kernels(device, dtype)


def decoder_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """For steps of few rows, which memory bandwidth and the cost of each call bound."""
    if device.type == "cpu":
        try:
            return NativeKernels(dtype)
        except BuildError as error:
            logger.warning("Decoding on the slower torch path: %s", error)
    return tower_kernels(device, dtype)
