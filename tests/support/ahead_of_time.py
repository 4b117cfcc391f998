"""Compile what TritonKernels launches at Qwen's shapes, for a GPU that is not here.

    python -m tests.support.ahead_of_time 80:bfloat16 90:float16

prints a line of JSON for each binary. Triton's interpreter must be off.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.cuda.kernels import TritonKernels
from epd.kernels.ops import AttentionOptions, Rotation

META = torch.device("meta")
# Steps of all sorts, to see that one binary serves them.
STEPS = [[(0, 1)], [(300, 1)] * 16, [(0, 256)], [(7, 1), (9, 1), (500, 33)], [(0, 2)]]


def launch_all(kernels):
    def empty(*shape):
        return torch.empty(shape, dtype=kernels.dtype, device=META)

    def rotation(rows, dim):
        return Rotation(*torch.empty(2, rows, dim // 2, device=META))

    kv = empty(2, 4, 28, 2, 16, 128)[:, :, 1]
    gated = kernels.gated_linear(*empty(2, 18944, 3584))
    for shapes in STEPS:
        batch = PagedBatch([SequenceSlice(at, n, range(0, at + n, 16)) for at, n in shapes], META)
        rows = len(batch.indices)
        kernels.paged_attention(empty(rows, 36 * 128), rotation(rows, 128), kv, batch)
        normed = AttentionOptions(gains=empty(32, 128), eps=1e-6)
        kernels.paged_attention(empty(rows, 36 * 128), rotation(rows, 128), kv, batch, normed)
        gated(kernels.rms_norm(empty(rows, 3584), empty(3584), 1e-6))
    for dim, lengths in [(80, [64, 16]), (80, [32]), (72, [1024]), (72, [100, 3])]:
        rows = sum(lengths)
        kernels.vision_attention(empty(rows, 48 * dim), 16, lengths, rotation(rows, dim))


def compile_all(arch, dtype):
    """Triton specialises the launches as it would at run time, and stops short of the device."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries, run = {}, triton.JITFunction.run

    def warm_up(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        binaries[binary.hash] = binary

    with mock.patch.object(triton.JITFunction, "run", warm_up):
        launch_all(TritonKernels(META, getattr(torch, dtype)))
    return binaries.values()


if __name__ == "__main__":
    for target in sys.argv[1:]:
        arch, dtype = target.split(":")
        for binary in compile_all(int(arch), dtype):
            facts = {
                "target": target,
                "kernel": binary.name,
                "bytes": len(binary.asm["cubin"]),
                "shared": binary.metadata.shared,
                "tensor_cores": "mma" in binary.asm["ptx"],
            }
            print(json.dumps(facts))
