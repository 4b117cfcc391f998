"""Call the C kernels on torch tensors."""

from collections.abc import Sequence
from ctypes import c_int64
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from epd.kernels.batch import PagedBatch
from epd.kernels.cpu.arena import Arena, huge_pages
from epd.kernels.cpu.integer import IntegerLinear, Integers
from epd.kernels.cpu.matrix import FUSED, PackedExperts, PackedLinear
from epd.kernels.cpu.program import merge_into_calls
from epd.kernels.cpu.quantized import QuantizedLinear, can_pack
from epd.kernels.cpu.structs import address, load_kernels
from epd.kernels.ops import (
    Attention,
    AttentionOptions,
    Cache,
    CacheLayer,
    Caches,
    Call,
    DeltaRule,
    DeltaRuleWeights,
    Experts,
    Linear,
    Op,
    Rotation,
    RoutedMlps,
    Routing,
    Value,
)
from epd.kernels.quantized import Quantized, Weight
from epd.kernels.reference import (
    ACTIVATIONS,
    CAUSAL,
    Activation,
    ExpertWeights,
    Kernels,
    Lookup,
    with_residual,
)

_ONLY_LAYER = CacheLayer("", 0)


class NativeKernels(Kernels):
    """Activations are float32. Sizes that the C code does not cover take the reference."""

    def __init__(
        self, dtype: torch.dtype, arch: str = "native", int8: bool = False, integers: bool = False
    ) -> None:
        """With `integers`, products round their operands to integers, if that is faster here."""
        super().__init__(torch.device("cpu"), dtype)
        self.name = "native int8" if int8 else "native"
        self.compute, self.int8 = torch.float32, int8
        self._weight_dtype = torch.int8 if int8 else dtype
        self._c = load_kernels(dtype, int8, arch)
        self._arena = Arena()
        widest = self._c.widest_fast_integers() if integers else 0
        has_shorts = widest == 16 and dtype is torch.float16
        # Whether products with eight-bit weights also round their inputs to eight bits.
        self.rounds_inputs = int8 and widest >= 8 and dtype is not torch.float32
        self.integers: Integers | None = None  # the format of matrices that come unquantised
        if self.rounds_inputs or (has_shorts and not int8):
            self.integers = Integers.BYTES if int8 else Integers.SHORTS
        self._attends_in_integers = has_shorts

    def pool(self, nbytes: int) -> Tensor:
        return huge_pages(nbytes)

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if isinstance(weight, Quantized) and not can_pack([weight]):
            return self.quantized_linear(weight, bias, activation)
        if activation in FUSED:
            return self._pack([weight], bias, activation)
        project, activate = self._pack([weight], bias, "none"), ACTIVATIONS[activation]
        return with_residual(lambda x: activate(project(x)))

    def gated_linear(
        self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Linear:
        if activation in FUSED and can_pack([gate, up]):
            return self._pack([gate, up], bias, activation)
        return super().gated_linear(gate, up, bias, activation)

    def four_bit_linear(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation, gated: bool
    ) -> Linear:
        dense = [weight for weight in weights if isinstance(weight, Tensor)]
        if not self.rounds_inputs or len(dense) < len(weights) or activation not in FUSED:
            return super().four_bit_linear(weights, bias, activation, gated)
        matrices = dense if gated or len(dense) == 1 else [torch.cat(dense)]
        return IntegerLinear(self._c, self._arena, matrices, bias, activation, Integers.NIBBLES)

    def tied(self, table: Tensor) -> tuple[Lookup, Linear]:
        head = self._pack([table], None, "none")
        return head.rows, head

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width, y = x.shape[-1], torch.empty_like(x)
        pointers = address(x), address(weight), y.data_ptr()
        self._c.rms_norm(*pointers, x.numel() // width, width, eps, torch.get_num_threads())
        return y

    def vision_attention(
        self, qkv: Tensor, heads: int, lengths: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        rows, width = len(qkv), qkv.shape[1] // 3
        if sum(lengths) != rows:
            raise ValueError(f"runs of {sum(lengths)} rows in all cannot cover {rows}")
        out, ends = qkv.new_empty(rows, width), (c_int64 * len(lengths))(*accumulate(lengths))
        angles = (rotation.cos, rotation.sin) if rotation else (None, None)
        pointers = *map(address, (qkv, *angles, out)), ends
        settings = len(ends), heads, width // heads, self._attends_in_integers
        self._c.vision_attention(*pointers, *settings, torch.get_num_threads())
        return out

    def paged_attention(
        self,
        qkv: Tensor,
        rotation: Rotation,
        kv: Tensor,
        batch: PagedBatch,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = kv.shape
        inputs = qkv, rotation.cos, rotation.sin
        out = Value(qkv.shape[1] - 2 * kv_heads * head_dim * options.stores)
        op = Attention(_values(*inputs), (out,), _ONLY_LAYER, head_dim, options)
        result = self._run_alone(op, inputs, {"": Cache(kv[:, :, None], batch)})
        if result is None:
            return super().paged_attention(qkv, rotation, kv, batch, options)
        return result

    def delta_rule(
        self, projected: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: PagedBatch
    ) -> Tensor:
        out = Value(weights.value_heads * weights.value_dim)
        op = DeltaRule(_values(projected), (out,), _ONLY_LAYER, weights)
        result = self._run_alone(op, [projected], {"": Cache(states[:, :, None], batch)})
        if result is None:
            return super().delta_rule(projected, weights, states, batch)
        return result

    def experts(
        self, experts: Sequence[ExpertWeights], activation: Activation, routing: Routing
    ) -> RoutedMlps:
        packable = all(can_pack([e.gate, e.up]) and can_pack([e.down]) for e in experts)
        if activation not in FUSED or not packable:
            return super().experts(experts, activation, routing)
        mlps = [
            (self._pack([e.gate, e.up], None, activation), self._pack([e.down], None, "none"))
            for e in experts
        ]
        return PackedExperts(mlps, routing, self._run_experts)

    def compile(self, ops: Sequence[Op], results: Sequence[Value]) -> Sequence[Op]:
        return merge_into_calls(self._c, ops, results)

    def _pack(self, weights: list[Weight], bias: Tensor | None, activation: str) -> PackedLinear:
        if quantized := [weight for weight in weights if isinstance(weight, Quantized)]:
            return QuantizedLinear(self._c, self._arena, quantized, bias, activation)
        dense = cast(list[Tensor], weights)
        if self.integers:
            integers = Integers.SHORTS if _is_sensitive(dense) else self.integers
            return IntegerLinear(self._c, self._arena, dense, bias, activation, integers)
        return PackedLinear(self._c, self._arena, dense, bias, activation, self._weight_dtype)

    def _run_experts(self, mlps: PackedExperts, x: Tensor, router_logits: Tensor) -> Tensor:
        op = Experts(_values(x, router_logits), _values(x), mlps)
        return cast(Tensor, self._run_alone(op, [x, router_logits], {}))

    def _run_alone(self, op: Op, inputs: Sequence[Tensor], caches: Caches) -> Tensor | None:
        """Run `op` as a program of its own. None if C does not cover its sizes."""
        [call] = merge_into_calls(self._c, [op], op.outputs)
        return call.function(caches, inputs)[0] if isinstance(call, Call) else None


def _is_sensitive(weights: Sequence[Tensor]) -> bool:
    """Whether a matrix makes few outputs of many inputs, as a router or a tower's connector does.

    All that follows depends on those few, and 16 bits cost so small a matrix little.
    """
    outputs, inputs = weights[0].shape
    return len(weights) == 1 and outputs <= min(inputs // 8, 1024)


def _values(*tensors: Tensor) -> tuple[Value, ...]:
    return tuple(Value(tensor.shape[1]) for tensor in tensors)
