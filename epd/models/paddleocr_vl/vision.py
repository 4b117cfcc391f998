"""PaddleOCR-VL's tower: SigLIP with 2-D RoPE, and learned positions stretched to each picture."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.reference import Kernels
from epd.layers.linear import linear
from epd.layers.weights import Weights
from epd.models import vit
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.recipe import Normalisation

_PROJECTOR_EPS = 1e-5


class PaddleOcrTower:
    def __init__(
        self,
        config: Settings,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        width, patch = config["hidden_size"], config["patch_size"]
        self._patch: int = patch
        self._merge: int = config["spatial_merge_size"]
        self._normalise = vit.Normaliser(normalisation, kernels)

        tower, side = weights.under("model.visual.vision_model"), config["image_size"] // patch
        filters, bias = tower.affine("embeddings.patch_embedding", width, 3, patch, patch)
        self._embed = kernels.linear(vit.patch_filters(filters), bias)
        table = tower.read("embeddings.position_embedding.weight", side**2, width)
        grid = table.view(1, side, side, width).permute(0, 3, 1, 2)
        self._positions = grid.to(kernels.device, torch.float32, copy=True)
        layers, eps = config["num_hidden_layers"], config["layer_norm_eps"]
        self._blocks = vit.clip_blocks(config, layers, "gelu_tanh", tower, kernels)
        self._last_norm = vit.layer_norm(tower, "post_layernorm", width, eps, kernels)
        half = width // config["num_attention_heads"] // 2
        theta = config["rope_parameters"].get("rope_theta", config["rope_theta"])
        frequencies = 1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
        self._frequencies = frequencies.expand(2, -1)

        projector, merged = weights.under("model.projector"), width * self._merge**2
        self._norm = vit.layer_norm(projector, "pre_norm", width, _PROJECTOR_EPS, kernels)
        self._up = linear(kernels, projector.matrix("linear_1", merged, merged, bias=True), "gelu")
        self._down = linear(kernels, projector.matrix("linear_2", output_width, merged, bias=True))

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        shapes = [vit.shape_of(part.pixels, self._patch) for part in parts]
        lengths = [math.prod(shape) for shape in shapes]
        patches = [vit.squares(self._normalise(part.pixels), self._patch) for part in parts]
        x = self._embed(torch.cat(patches))
        x += torch.cat([self._stretched_positions(shape) for shape in shapes]).to(x.dtype)
        rotation = vit.axial_rotation(shapes, self._frequencies, x.device)
        for block in self._blocks:
            x = block(x, lengths, rotation)
        grids = zip(self._norm(self._last_norm(x)).split(lengths), shapes, strict=True)
        tokens = [vit.squares(grid.view(1, *shape, -1), self._merge) for grid, shape in grids]
        return torch.split(self._down(self._up(torch.cat(tokens))), [len(each) for each in tokens])

    def _stretched_positions(self, shape: vit.Shape) -> Tensor:
        grid = F.interpolate(self._positions, shape, mode="bilinear", align_corners=False)
        return grid[0].flatten(1).T
