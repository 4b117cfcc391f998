"""For each method of `Kernels`, a trial that runs it on seeded inputs.

A trial takes the arguments of a real call, and uses only their shapes, formats and settings. It
runs once with the fast kernels and once with the reference, and returns all that they wrote.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epd.kernels.checks import mixers
from epd.kernels.checks.inputs import Inputs
from epd.kernels.checks.programs import program
from epd.kernels.draw import UNDECIDED
from epd.kernels.ops import Linear, Rotation, Routing
from epd.kernels.quantized import Weight
from epd.kernels.reference import Activation, ExpertWeights, Kernels

Trial = Callable[..., list[Tensor]]  # of the kernels, the `Inputs` and a call's arguments

_ROWS = 1, 5, 70  # products take another path for one row, for a few, and for more than 64


def trial_of(name: str) -> Trial:
    """A kernel that has no trial of its own is taken to work on rows, as a norm does."""
    return _TRIALS.get(name) or partial(_on_rows, name)


def _on_rows(name: str, kernels: Kernels, inputs: Inputs, *real: Any, **named: Any) -> list[Tensor]:
    def like(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if argument.dim() == 1:
            return kernels.place(inputs.uniform(0.5, 1.5, len(argument)))
        return kernels.place(inputs.normal(inputs.long, argument.shape[-1]))

    result = getattr(kernels, name)(*map(like, real), **{k: like(v) for k, v in named.items()})
    return [result] if isinstance(result, Tensor) else list(result)


def _products(kernels: Kernels, inputs: Inputs, project: Linear, weight: Weight) -> list[Tensor]:
    outputs, width = weight.shape
    results = [project(kernels.place(inputs.normal(rows, width))) for rows in _ROWS]
    x, residual = (kernels.place(inputs.normal(5, each)) for each in (width, outputs))
    return [*results, project(x, residual)]


def _linear(
    name: str,
    kernels: Kernels,
    inputs: Inputs,
    weight: Weight,
    bias: Tensor | None = None,
    activation: Activation = "none",
) -> list[Tensor]:
    weight = inputs.like(weight)
    bias = None if bias is None else inputs.normal(len(weight))
    return _products(kernels, inputs, getattr(kernels, name)(weight, bias, activation), weight)


def _gated_linear(
    kernels: Kernels,
    inputs: Inputs,
    gate: Weight,
    up: Weight,
    bias: Tensor | None = None,
    activation: Activation = "silu",
) -> list[Tensor]:
    gate, up = inputs.like(gate), inputs.like(up)
    bias = None if bias is None else inputs.normal(2 * len(gate))
    return _products(kernels, inputs, kernels.gated_linear(gate, up, bias, activation), gate)


def _four_bit_linear(
    kernels: Kernels, inputs: Inputs, weights: Sequence[Weight], *_: object
) -> list[Tensor]:
    """Without a gate, which would magnify the rounding. `gated_linear` tries the same gating."""
    weight = inputs.like(weights[0])
    project = kernels.four_bit_linear([weight], inputs.normal(len(weight)), "none", False)
    return _products(kernels, inputs, project, weight)


def _tied(kernels: Kernels, inputs: Inputs, table: Tensor) -> list[Tensor]:
    count, width = map(inputs.side, table.shape)
    lookup, head = kernels.tied(table := inputs.normal(count, width, scale=width**-0.5))
    return [lookup(inputs.ranking(1, count)[0]), *_products(kernels, inputs, head, table)]


def _experts(
    kernels: Kernels,
    inputs: Inputs,
    experts: Sequence[ExpertWeights],
    activation: Activation,
    routing: Routing,
) -> list[Tensor]:
    count = min(len(experts), routing.top_k + 2) if inputs.is_small else len(experts)
    own = [ExpertWeights(*map(inputs.like, (e.gate, e.up, e.down))) for e in experts[:count]]
    if routing.scales is not None:
        routing = replace(routing, scales=inputs.uniform(0.5, 1.5, count).float())
    mlps, width = kernels.experts(own, activation, routing), own[0].gate.shape[1]
    # The logits have no ties, which two right kernels might break differently.
    cases = ((inputs.normal(rows, width), inputs.ranking(rows, count) / -4) for rows in _ROWS)
    return [mlps(*map(kernels.place, case)) for case in cases]


def _vision_attention(
    kernels: Kernels,
    inputs: Inputs,
    qkv: Tensor,
    heads: int,
    lengths: Sequence[int],
    rotation: Rotation | None,
) -> list[Tensor]:
    def attend(*runs: int) -> Tensor:
        rows = kernels.place(inputs.normal(sum(runs), qkv.shape[1]))
        angles = rotation and mixers.rotation_of(inputs, sum(runs), rotation.cos.shape[1])
        return kernels.vision_attention(rows, heads, runs, angles)

    return [attend(inputs.long, 5), attend(64, 17)]  # windows of up to 64 have their own tile


def _draw(kernels: Kernels, inputs: Inputs, scores: Tensor, *_: Tensor) -> list[Tensor]:
    cuts = [(lowest, top_p) for lowest in (-torch.inf, 5.0) for top_p in (1.0, 0.8, 0.3)] * 3
    lowest, top_p = torch.tensor(cuts, device=inputs.device).T[:, :, None].contiguous()
    scores = inputs.normal(len(cuts), inputs.side(scores.shape[1])).float()
    scores = scores - scores.amax(dim=1, keepdim=True) + 6  # so that `lowest` leaves a few tokens
    keys = inputs.integers(-(1 << 15), 1 << 15, len(cuts), 2).int() * 65_521
    tokens = torch.full((len(cuts),), UNDECIDED, device=inputs.device)
    tokens[0] = 1  # a row that is decided must stay so
    kernels.draw(scores, lowest, top_p, keys, tokens)
    # Ids are compared bit by bit, since the next id is as wrong as any other.
    return [tokens[:, None] >> torch.arange(32, device=inputs.device) & 1]


_TRIALS: dict[str, Trial] = {
    "linear": partial(_linear, "linear"),
    "quantized_linear": partial(_linear, "quantized_linear"),
    "gated_linear": _gated_linear,
    "four_bit_linear": _four_bit_linear,
    "tied": _tied,
    "experts": _experts,
    "vision_attention": _vision_attention,
    "paged_attention": mixers.paged_attention,
    "delta_rule": mixers.delta_rule,
    "compile": program,
    "draw": _draw,
}
