"""Qwen3-VL's tower: learned positions stretched to each part, and features from inner layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.ops import Linear
from epd.kernels.reference import Kernels
from epd.layers.linear import linear
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.qwen2_vl.vision import EPS, Qwen2VlTower, Shape
from epd.models.recipe import Normalisation
from epd.models.vit import Norm, layer_norm


class DeepStackTower(Qwen2VlTower):
    width_key = "hidden_size"
    patch_bias = True

    def __init__(
        self,
        config: Settings,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        super().__init__(config, output_width, normalisation, weights, kernels)
        count = config["num_position_embeddings"]
        table = self.weights.read("pos_embed.weight", count, self.width)
        grid = table.view(1, math.isqrt(count), -1, self.width).permute(0, 3, 1, 2)
        self._positions = grid.to(kernels.device, torch.float32, copy=True)
        self._taps = {
            layer: self._tap(self.weights.under(f"deepstack_merger_list.{index}"))
            for index, layer in enumerate(config["deepstack_visual_indexes"])
        }

    def encode(self, x: Tensor, shapes: list[Shape]) -> Tensor:
        """Each token's embedding, and beside it its deep-stack features."""
        x = x + torch.cat([self._stretched_positions(shape) for shape in shapes]).to(x.dtype)
        rotation = self.rotation(self.places(shapes))
        features = []
        for index, block in enumerate(self.blocks):
            x = block(x, [rows * columns for rows, columns in shapes], rotation)
            if index in self._taps:
                features.append(self._taps[index](x))
        return torch.cat([self.merger(x), *features], dim=1)

    def mlp(self, weights: Weights) -> tuple[Linear, Linear]:
        inner = self.config["intermediate_size"]
        return (
            linear(
                self.kernels,
                weights.matrix("linear_fc1", inner, self.width, bias=True),
                "gelu_tanh",
            ),
            linear(self.kernels, weights.matrix("linear_fc2", self.width, inner, bias=True)),
        )

    def _merger(self, weights: Weights) -> Norm:
        return self.projection(self.norm(weights, "norm"), weights, "linear_fc1", "linear_fc2")

    def _tap(self, weights: Weights) -> Norm:
        """A deep-stack merger. Unlike the main one, it norms a token's patches as one row."""
        merged = self.width * self.merge**2
        norm = layer_norm(weights, "norm", merged, EPS, self.kernels)
        project = self.projection(norm, weights, "linear_fc1", "linear_fc2")
        return lambda x: project(x.view(-1, merged))

    def _stretched_positions(self, shape: Shape) -> Tensor:
        grid = F.interpolate(self._positions, shape, mode="bilinear", align_corners=True)
        return self.in_merge_order(grid[0].permute(1, 2, 0))
