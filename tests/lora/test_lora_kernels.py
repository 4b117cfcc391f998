"""The `Lora` operation in C and in torch, against products with merged weights."""

import pytest
import torch

from epd.kernels import ops
from epd.kernels.cpu.kernels import NativeKernels
from epd.kernels.lora_slots import NO_SLOT, LoraSlots
from epd.kernels.program import Program
from epd.kernels.reference import ACTIVATIONS, Kernels
from epd.layers.decoder import Decoder
from epd.layers.lora import adapted_product
from epd.layers.matrix import Matrix
from epd.layers.ranks import Ranks
from epd.protocol.lora import Adapter, LoraPair
from tests.support.cpu import TOLERANCE, assert_close, lesser_arches, random, threads

CPU = torch.device("cpu")


def adapter_of(digest, shapes, rank, dtype):
    """Also returns what it adds to each module."""
    halves = {
        name: (
            (random(rank, inputs + len(name))[:, :inputs] / inputs**0.5).to(dtype).float(),
            (random(outputs, rank) / rank**0.5).to(dtype).float(),
        )
        for name, (outputs, inputs) in shapes.items()
    }
    pairs = {
        name: LoraPair(rank, shapes[name], a.numpy().tobytes(), b.numpy().tobytes())
        for name, (a, b) in halves.items()
    }
    return Adapter(digest, False, 1.0, pairs), {name: b @ a for name, (a, b) in halves.items()}


def compare(kernels, rows, inputs, outputs, activation, gated):
    dtype, shapes = kernels.dtype, {"q": (outputs, inputs), "kk": (outputs, inputs)}
    base = {n: (random(outputs + len(n), inputs)[:outputs] / 16).to(dtype).float() for n in shapes}
    q, k = (Matrix.of(weight, None, name) for name, weight in base.items())
    lora, x, slots = LoraSlots(3, 16, CPU, dtype), ops.Value(inputs), ops.Value(1)
    matrices = (q, activation, k) if gated else (Matrix.fuse(q, k), activation, None)
    product, term = adapted_product(kernels, lora, x, slots, *matrices)
    program = Program(kernels, [product, term], term.outputs)

    # The slots first hold larger adapters, of which nothing may be left.
    lora.load({slot: adapter_of(f"old {slot}", shapes, 16, dtype)[0] for slot in range(3)})
    choices = [
        adapter_of("a", shapes, 16, dtype),
        adapter_of("b", {"kk": shapes["kk"]}, 5, dtype),
        (None, {}),
        adapter_of("c", shapes, 1, dtype),
    ]
    by_row = [choices[row * row % 7 % 4 if row % 5 else 3] for row in range(rows)]
    chosen, loads = lora.assign([adapter for adapter, _ in by_row])
    lora.load(loads)
    values = random(rows, inputs, dtype=dtype)
    tensors = {x: values, slots: torch.tensor(chosen, dtype=torch.float32)[:, None]}
    with threads(2):
        program(tensors, {})

    merged = [torch.cat([base[n] + added.get(n, 0) for n in base]) for _, added in by_row]
    y, activate = torch.einsum("roi,ri->ro", torch.stack(merged), values), ACTIVATIONS[activation]
    expected = activate(y[:, :outputs]) * y[:, outputs:] if gated else activate(y)
    assert_close(tensors[term.outputs[0]], expected, dtype)
    return program


@pytest.mark.parametrize("arch", ["native", *lesser_arches()])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_c_gives_the_merged_products(dtype, arch):
    kernels = NativeKernels(dtype, arch)
    for activation, gated in [("none", False), ("silu", True), ("gelu_tanh", False)]:
        for sizes in [(1, 64, 64), (7, 3, 1), (75, 83, 141)]:
            assert len(compare(kernels, *sizes, activation, gated).ops) == 1


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_in_c_and_in_torch(activation):
    for kernels in (Kernels(CPU, torch.float32), NativeKernels(torch.float32)):
        for gated in (False, True):
            compare(kernels, 19, 40, 24, activation, gated)


def test_a_new_adapter_takes_the_least_recently_used_slot():
    lora = LoraSlots(2, 1, CPU, torch.float32)
    a, b, c = (Adapter(digest, False, 1.0, {}) for digest in "abc")

    def step(*adapters):
        slots, loads = lora.assign(adapters)
        lora.load(loads)
        return slots, list(loads.values())

    assert step(a, None, b, a) == ([0, NO_SLOT, 1, 0], [a, b])
    assert step(a) == ([0], [])
    assert step(c) == ([1], [c])
    assert step(b, a) == ([1, 0], [b])  # `a` is older than `c`, but this step needs it


def test_a_step_with_adapters_is_still_one_call(models):
    family, kernels = models("smolvlm").family, NativeKernels(torch.float32)
    lora = LoraSlots(2, 8, CPU, torch.float32)
    plain, adapted = (
        Decoder(family.decoder, family.weights(), kernels, Ranks(), own) for own in (None, lora)
    )
    assert len(plain.program.ops) == len(adapted.program.ops) == 1
    assert len(lora.shapes) == 7 * len(family.decoder.layers)
