"""Choose the fastest dtype and kernels for a device."""

import logging
from functools import cache

import torch

from epd.config_values import ROUNDED_AT_LOAD
from epd.errors import ConfigError, first_line
from epd.kernels.cpu.build import BuildError
from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.packed import (
    FbgemmKernels,
    OneDnnKernels,
    cpu_has_amx,
    cpu_has_bfloat16,
    cpu_has_fbgemm,
)
from epd.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def fastest_dtype(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if cpu_has_bfloat16():
        return "bfloat16"
    return "float16" if cpu_has_fbgemm() else "float32"


def tower_kernels(
    device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> Kernels:
    """A tower multiplies many rows at once, and only oneDNN can use Intel's AMX units for that."""
    is_rounded = quantization in ROUNDED_AT_LOAD
    if device.type == "cpu" and dtype == torch.bfloat16 and cpu_has_amx() and not is_rounded:
        return torch_kernels(device, dtype)
    return decoder_kernels(device, dtype, quantization)


def decoder_kernels(
    device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> Kernels:
    """With `int4`, what does not take four bits takes eight on a CPU, and `dtype` on a GPU."""
    if device.type == "cpu":
        kernels = _cpu_kernels(dtype, quantization)
    elif quantization == "int8":
        raise ConfigError("int8 runs only on CPUs. Leave out --quantization, or set num_gpus to 0.")
    else:
        kernels = (gpu_kernels if device.type == "cuda" else torch_kernels)(device, dtype)
    kernels.int4 = quantization == "int4"
    return kernels


def _cpu_kernels(dtype: torch.dtype, quantization: str | None) -> Kernels:
    is_rounded = quantization in ROUNDED_AT_LOAD
    try:
        return NativeKernels(dtype, int8=is_rounded, integers=True)
    except BuildError as error:
        if is_rounded:
            raise ConfigError(f"{quantization} needs the compiled kernels, but {error}") from None
        _warn_once(f"Taking the slower torch path: {error}")
        return _instead(torch_kernels(torch.device("cpu"), dtype), error)


def torch_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu" and cpu_has_fbgemm():
        in_hardware = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16())
        return (OneDnnKernels if in_hardware else FbgemmKernels)(device, dtype)
    return Kernels(device, dtype)


def gpu_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    try:
        from epd.kernels.cuda.kernels import TritonKernels

        kernels = TritonKernels(device, dtype)
        ones = kernels.place(torch.ones(1, 64))
        kernels.rms_norm(ones, ones[0], 1e-6)  # the simplest kernel; a worker checks the others
    except Exception as error:  # it may lack a C compiler, Python's headers or support for this GPU
        _warn_once(f"Taking the slower torch path, since Triton does not work: {error!r}")
        return _instead(Kernels(device, dtype), error)
    return kernels


@cache
def _warn_once(text: str) -> None:
    """A worker chooses kernels for its tower, and again for its decoder."""
    logger.warning(text)


def _instead(kernels: Kernels, error: Exception) -> Kernels:
    kernels.unavailable = first_line(error)
    return kernels
