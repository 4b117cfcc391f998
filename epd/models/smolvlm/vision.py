"""SmolVLM's SigLIP tower, and the connector that shrinks its output for the decoder."""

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


class SmolVlmTower:
    def __init__(
        self,
        config: Settings,
        shuffle: int,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        width, patch = config["hidden_size"], config["patch_size"]
        tower = weights.under("model.vision_model")
        self._patch: int = patch
        self._side: int = config["image_size"] // patch
        self._shuffle = shuffle
        self._normalise = Normaliser(normalisation, kernels)
        filters, bias = tower.affine("embeddings.patch_embedding", width, 3, patch, patch)
        self._embed = kernels.linear(patch_filters(filters), bias)
        table = tower.read("embeddings.position_embedding.weight", self._side**2, width)
        self._positions = kernels.place(table[_position_ids(self._side)])
        self._blocks = clip_blocks(config, config["num_hidden_layers"], "gelu_tanh", tower, kernels)
        self._norm = layer_norm(tower, "post_layernorm", width, config["layer_norm_eps"], kernels)
        connector = weights.under("model.connector.modality_projection")
        self._project = linear(kernels, connector.matrix("proj", output_width, width * shuffle**2))

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        tiles = len(parts)
        pixels = torch.cat([self._normalise(part.pixels) for part in parts])
        x = self._embed(squares(pixels, self._patch))
        x.view(tiles, self._side**2, -1).add_(self._positions)
        for block in self._blocks:
            x = block(x, [self._side**2] * tiles)
        patches = self._norm(x).view(tiles, self._side, self._side, -1)
        return self._project(squares(patches, self._shuffle)).chunk(tiles)


def _position_ids(side: int) -> Tensor:
    """Patches are binned in float32, which is not the identity where 1 / side is inexact."""
    bounds = torch.arange(1 / side, 1.0, 1 / side)
    bins = torch.bucketize(torch.arange(side) * (1.0 / torch.tensor(side)), bounds, right=True)
    return (bins[:, None] * side + bins).flatten()
