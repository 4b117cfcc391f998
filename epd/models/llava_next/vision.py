"""LLaVA-NeXT's CLIP tower, its projector, and the unpadding of a row of tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epd.kernels.reference import Kernels
from epd.layers.linear import linear
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.recipe import Normalisation
from epd.models.vit import Normaliser, clip_blocks, layer_norm, patch_filters, squares
from epd.protocol.prompt import Box


class LlavaNextTower:
    def __init__(
        self,
        config: Settings,
        layers: int,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        """The features come from an inner layer, so only the first `layers` are loaded."""
        width, patch = config["hidden_size"], config["patch_size"]
        tower = weights.under("model.vision_tower")
        embeddings = tower.under("embeddings")
        self._patch: int = patch
        self._side: int = config["image_size"] // patch
        self._normalise = Normaliser(normalisation, kernels)
        filters = embeddings.read("patch_embedding.weight", width, 3, patch, patch)
        self._embed = kernels.linear(patch_filters(filters))
        self._summary = kernels.place(embeddings.read("class_embedding", width))
        table = embeddings.read("position_embedding.weight", 1 + self._side**2, width)
        self._positions = kernels.place(table)
        self._norm = layer_norm(tower, "pre_layrnorm", width, config["layer_norm_eps"], kernels)
        self._blocks = clip_blocks(config, layers, "quick_gelu", tower, kernels)
        projector = weights.under("model.multi_modal_projector")
        self._up = linear(
            kernels, projector.matrix("linear_1", output_width, width, bias=True), "gelu"
        )
        self._down = linear(
            kernels, projector.matrix("linear_2", output_width, output_width, bias=True)
        )
        self._newline = kernels.place(weights.read("model.image_newline", output_width))

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        pixels = torch.cat([self._normalise(part.pixels) for part in parts])
        tiles, length = len(pixels), len(self._positions)
        patches = self._embed(squares(pixels, self._patch)).view(tiles, length - 1, -1)
        x = torch.cat([self._summary.expand(tiles, 1, -1), patches], dim=1) + self._positions
        x = self._norm(x.flatten(0, 1))
        for block in self._blocks:
            x = block(x, [length] * tiles)
        features = self._down(self._up(x)).view(tiles, length, -1)[:, 1:]
        rows = features.unflatten(1, (self._side, self._side)).split([len(p.pixels) for p in parts])
        return [self._unpad(row, part.keep) for row, part in zip(rows, parts, strict=True)]

    def _unpad(self, tiles: Tensor, keep: Box | None) -> Tensor:
        if keep is None:
            return tiles.flatten(0, 2)
        kept = tiles.transpose(0, 1).flatten(1, 2)[keep.top : keep.bottom, keep.left : keep.right]
        return torch.cat([kept, self._newline.expand(len(kept), 1, -1)], dim=1).flatten(0, 1)
