"""The one form that every quantised checkpoint's matrices are brought to, without growing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """A matrix [outputs, inputs]. Its stored column `k` holds `(value - zero) * scale`.

    `values` is float8_e4m3fn or int8, [outputs, inputs], or else uint8, [outputs, inputs / 2],
    with two unsigned values of four bits in a byte, low nibble first. The scale and the zero are
    those of the group `k // group_size`, and a row's last group may be short.

    The tensors may be strided views of a mapped file. Copy what you keep.
    """

    values: Tensor
    scales: Tensor  # [outputs, groups], in the float type that the checkpoint has
    inputs: int
    group_size: int  # `inputs`, if a row has one scale
    zeros: Tensor | None = (
        None  # [outputs, groups], of the values' dtype; None: 8 for four bits, or 0
    )
    order: Tensor | None = None  # int64: stored column `k` multiplies input `order[k]`

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def bits(self) -> int:
        return 4 if self.values.dtype is torch.uint8 else 8

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=zeros)

    def to(self, device: torch.device) -> "Quantized":
        """A contiguous copy."""
        tensors = {name: getattr(self, name) for name in ("values", "scales", "zeros", "order")}
        copies = {
            name: tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
            if tensor is not None
        }
        return replace(self, **copies)

    def unpacked(self) -> Tensor:
        """`values` with a column for each stored column."""
        return unpack_nibbles(self.values)[:, : self.inputs] if self.bits == 4 else self.values

    def dequantize_stored(self) -> Tensor:
        """In float32, with the columns in their stored order."""
        weight = self.unpacked().float()
        if short := -self.inputs % self.group_size:
            weight = F.pad(weight, (0, short))
        groups = weight.unflatten(1, (-1, self.group_size))
        if self.zeros is not None:
            groups -= self.zeros[:, :, None]
        elif self.bits == 4:
            groups -= 8
        groups *= self.scales[:, :, None]
        return weight[:, : self.inputs]

    def dequantize(self) -> Tensor:
        """The matrix that this stands for, in float32."""
        stored = self.dequantize_stored()
        return stored if self.order is None else stored[:, self.order.argsort()]

    def stored_run(self, start: int, stop: int) -> "Quantized":
        """A run of the stored columns, as a matrix whose inputs come in that order.

        If the run starts inside a group, the groups are divided, and the pieces repeat the scale.
        """
        inputs = stop - start
        if self.scales.shape[1] == 1:
            size, groups = inputs, torch.zeros(1, dtype=torch.int64)
        else:
            size = math.gcd(self.group_size, start)
            groups = torch.arange(start, stop, size) // self.group_size
        if self.bits == 8:
            values = self.values[:, start:stop]
        elif start % 2 or stop % 2:
            values = pack_nibbles(self.unpacked()[:, start:stop])
        else:
            values = self.values[:, start // 2 : stop // 2]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Quantized(values, self.scales[:, groups], inputs, min(size, inputs), zeros)


Weight = Tensor | Quantized


def same_format(a: Weight, b: Weight) -> bool:
    """Whether `stack` can make one matrix of the two."""
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    if (a.values.dtype, a.group_size) != (b.values.dtype, b.group_size):
        return False
    if a.order is None or b.order is None:
        same_order = a.order is b.order
    else:
        same_order = torch.equal(a.order, b.order)
    return same_order and (a.zeros is None) == (b.zeros is None)


def stack(weights: Sequence[Weight]) -> Weight:
    """The rows of all `weights`, which have the same format, as one matrix."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(cast(list[Tensor], list(weights)))
    each = cast(Sequence[Quantized], weights)
    zeros = [weight.zeros for weight in each if weight.zeros is not None]
    return replace(
        first,
        values=torch.cat([weight.values for weight in each]),
        scales=torch.cat([weight.scales for weight in each]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def stack_runs(weights: Sequence[Weight]) -> list[Weight]:
    """As few matrices as hold the rows of `weights` in their order."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and same_format(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [stack(run) for run in runs]


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] as [..., 2 * n], low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack_nibbles(values: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`. A zero completes an odd count."""
    if values.shape[-1] % 2:
        values = F.pad(values, (0, 1))
    return values[..., 0::2] | values[..., 1::2] << 4
