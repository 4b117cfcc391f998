"""The list of operations that a decoder's layers build.

A layer's `emit` reads like a forward pass, but runs once, at load, on `Value`s in place of tensors.
Each call here packs its weights for the kernels and appends one operation to a list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from epd.kernels import ops
from epd.kernels.lora_slots import NO_SLOT, LoraSlots
from epd.kernels.ops import CacheLayer, Op, Value
from epd.kernels.reference import Activation, ExpertWeights, Kernels
from epd.layers.four_bits import expert_in_four_bits, takes_four_bits
from epd.layers.linear import linear
from epd.layers.lora import adapted_product
from epd.layers.matrix import Matrix
from epd.layers.ranks import Ranks
from epd.layers.rope import Rope


@dataclass(frozen=True, slots=True)
class MediaRows:
    rows: Tensor  # the rows of a step that are placeholders
    embeddings: Tensor  # [row, embedding_width]


@dataclass(frozen=True, slots=True)
class ModelInput:
    """A step's rows, on the device."""

    token_ids: Tensor
    positions: Tensor  # [row, 1], or with MRoPE [row, 3]
    media: MediaRows | None = None
    lora_slots: Tensor | None = None  # [row, 1] in float32; by default no row has an adapter


InputFunction = Callable[[ModelInput], Sequence[Tensor]]


class Graph:
    def __init__(
        self, kernels: Kernels, ranks: Ranks, lora: LoraSlots | None = None, layers: int = 1
    ) -> None:
        self._layers = layers
        self.kernels = kernels
        self.ranks = ranks
        self.ops: list[Op] = []
        self.input_functions: list[tuple[InputFunction, tuple[Value, ...]]] = []
        self._rotations: dict[Rope, tuple[Value, ...]] = {}
        self._lora = (lora, self.inputs(_lora_slots, 1)[0]) if lora else None

    def inputs(self, function: InputFunction, *widths: int) -> tuple[Value, ...]:
        """Values that torch computes from the step's input, before the first operation.

        `function` returns a contiguous [row, width] tensor for each of `widths`, in the dtype
        `kernels.compute`. Layers that pass equal functions share the values.
        """
        for known, values in self.input_functions:
            if known == function:
                return values
        values = tuple(map(Value, widths))
        self.input_functions.append((function, values))
        return values

    def rotation(self, rope: Rope) -> tuple[Value, ...]:
        """The cosines and sines of the rows' positions. Layers with an equal RoPE share them."""
        if rope not in self._rotations:
            frequencies = rope.frequencies().to(self.kernels.device)
            axes = torch.tensor(rope.axes or [0], device=self.kernels.device)

            def cos_and_sin(step: ModelInput) -> list[Tensor]:
                positions = (
                    step.positions[:, axes] if step.positions.shape[1] > 1 else step.positions
                )
                angles, factor = (positions * frequencies).contiguous(), rope.attention_factor
                both = [angles.cos(), angles.sin()]
                return both if factor == 1 else [each.mul_(factor) for each in both]

            self._rotations[rope] = self.inputs(cos_and_sin, len(frequencies), len(frequencies))
        return self._rotations[rope]

    def norm(self, x: Value, gain: Tensor, eps: float) -> Value:
        return self._emit(ops.Norm, [x], x.width, self.kernels.place(gain), eps)

    def linear(self, x: Value, *matrices: Matrix, activation: Activation = "none") -> Value:
        """Several `matrices` are fused: their outputs lie side by side."""
        return self._product(x, Matrix.fuse(*matrices), activation, None)

    def gated_linear(self, x: Value, gate: Matrix, up: Matrix, activation: Activation) -> Value:
        return self._product(x, gate, activation, up)

    def row_parallel_linear(self, x: Value, matrix: Matrix) -> Value:
        """The whole product, where each rank's `x` is its equal share of `matrix`'s inputs."""
        if self.ranks.size == 1:
            return self.linear(x, matrix)
        inputs, share = matrix.input_share(self.ranks)
        if isinstance(inputs, Tensor):  # other ranks have some of them
            join, wanted = self.ranks.join, inputs.to(self.kernels.device, copy=True)
            x = self.call(lambda own: join(own)[:, wanted].contiguous(), len(wanted), x)
        return self.all_reduce(self.linear(x, share))

    def add(self, a: Value, b: Value, scale: float = 1.0) -> Value:
        """`(a + b) * scale`. Pass the residual as `a`: the sum is then fused into `b`'s matmul."""
        return self._emit(ops.Add, [a, b], a.width, scale)

    def multiply(self, a: Value, b: Value) -> Value:
        """Element by element. The widths must be equal: nothing is broadcast."""
        return self._emit(ops.Multiply, [a, b], a.width)

    def attention(
        self,
        qkv: Value,
        rope: Rope,
        cache: CacheLayer,
        heads: int,
        head_dim: int,
        gains: Sequence[Tensor] = (),
        **options: Any,
    ) -> Value:
        """`gains` and `options` are the fields of `AttentionOptions`."""
        placed = self.kernels.place(torch.cat([*gains])) if gains else None
        settings = cache, head_dim, ops.AttentionOptions(gains=placed, **options)
        return self._emit(ops.Attention, [qkv, *self.rotation(rope)], heads * head_dim, *settings)

    def delta_rule(
        self, projected: Value, cache: CacheLayer, weights: ops.DeltaRuleWeights
    ) -> Value:
        names = "conv", "decay_rate", "decay_bias", "gain"
        placed: dict[str, Any] = {name: self._float32(getattr(weights, name)) for name in names}
        width = weights.value_heads * weights.value_dim
        return self._emit(ops.DeltaRule, [projected], width, cache, replace(weights, **placed))

    def experts(
        self,
        x: Value,
        router_logits: Value,
        experts: Sequence[ExpertWeights],
        activation: Activation,
        routing: ops.Routing,
    ) -> Value:
        if routing.scales is not None:
            routing = replace(routing, scales=self._float32(routing.scales))
        if self.kernels.int4:
            experts = [expert_in_four_bits(expert) for expert in experts]
        mlps = self.kernels.experts(experts, activation, routing)
        return self._emit(ops.Experts, [x, router_logits], x.width, mlps)

    def all_reduce(self, partial: Value) -> Value:
        """The sum over the tensor-parallel ranks, each of which computed a part."""
        if self.ranks.size == 1:
            return partial
        return self.call(self.ranks.sum, partial.width, partial)

    def call(self, function: Callable[..., Tensor], width: int, *inputs: Value) -> Value:
        """Any torch function of `inputs`. On a CPU it splits the one call into C in two."""
        return self._emit(ops.Call, inputs, width, lambda _, tensors: [function(*tensors)])

    def _product(
        self, x: Value, matrix: Matrix, activation: Activation, up: Matrix | None
    ) -> Value:
        four_bits = takes_four_bits(self.kernels, matrix, up is not None, self._layers)
        if not self._lora:
            project = linear(self.kernels, matrix, activation, up, four_bits)
            return self._emit(ops.Product, [x], matrix.outputs, project)
        lora, slots = self._lora
        self.ops += adapted_product(self.kernels, lora, x, slots, matrix, activation, up, four_bits)
        return self.ops[-1].outputs[0]

    def _emit(
        self, kind: Callable[..., Op], inputs: Sequence[Value], width: int, *settings: object
    ) -> Value:
        self.ops.append(kind(tuple(inputs), (output := Value(width),), *settings))
        return output

    def _float32(self, weight: Tensor) -> Tensor:
        return weight.to(self.kernels.device, torch.float32, copy=True).contiguous()


def _lora_slots(step: ModelInput) -> list[Tensor]:
    if step.lora_slots is not None:
        return [step.lora_slots]
    return [step.token_ids.new_full((len(step.token_ids), 1), NO_SLOT, dtype=torch.float32)]
