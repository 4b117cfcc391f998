"""Qwen2.5-VL's tower: most layers attend only within square windows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.ops import Linear
from epd.layers.weights import Weights
from epd.models.qwen2_vl.vision import EPS, Qwen2VlTower, Shape
from epd.models.vit import Norm, rms_norm


class WindowTower(Qwen2VlTower):
    width_key = "hidden_size"

    def encode(self, x: Tensor, shapes: list[Shape]) -> Tensor:
        group, windows = self.merge**2, self._windows(shapes)
        tokens = torch.cat(windows)
        patches = (tokens[:, None] * group + torch.arange(group)).flatten()
        rotation = self.rotation(self.places(shapes)[patches])
        in_parts = [rows * columns for rows, columns in shapes]
        in_windows = [len(window) * group for window in windows]
        x = x[patches.to(x.device)]
        for index, block in enumerate(self.blocks):
            whole = index in self.config["fullatt_block_indexes"]
            x = block(x, in_parts if whole else in_windows, rotation)
        return self.merger(x)[tokens.argsort().to(x.device)]

    def norm(self, weights: Weights, name: str) -> Norm:
        return rms_norm(weights, name, self.width, EPS, self.kernels)

    def mlp(self, weights: Weights) -> tuple[Linear, Linear]:
        inner = self.config["intermediate_size"]
        gate, gate_bias = weights.affine("gate_proj", inner, self.width)
        up, up_bias = weights.affine("up_proj", inner, self.width)
        down, down_bias = weights.affine("down_proj", self.width, inner)
        # Pad the published width of 3,420: fast GPU matmuls need rows that are 16-byte multiples.
        zeros = 0, -inner % 8
        gate, up = (F.pad(weight, (0, 0, *zeros)) for weight in (gate, up))
        bias = torch.cat([F.pad(gate_bias, zeros), F.pad(up_bias, zeros)])
        return (
            self.kernels.gated_linear(gate, up, bias),
            self.kernels.linear(F.pad(down, zeros), down_bias),
        )

    def _windows(self, shapes: list[Shape]) -> list[Tensor]:
        """Each window's token indices. Sorting a part's windows by size lets equal ones batch."""
        side = self.config["window_size"] // self.merge // self.patch
        windows: list[Tensor] = []
        first = 0
        for shape in shapes:
            rows, columns = (patches // self.merge for patches in shape)
            grid = torch.arange(first, first + rows * columns).view(rows, columns)
            cut = [window.flatten() for band in grid.split(side) for window in band.split(side, 1)]
            windows += sorted(cut, key=len)
            first += rows * columns
        return windows
