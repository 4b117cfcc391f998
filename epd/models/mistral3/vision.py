"""The Pixtral tower, and the projector that merges each square of its patches into a token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from epd.kernels.reference import Kernels
from epd.layers.linear import linear
from epd.layers.matrix import Matrix
from epd.layers.stack import DecoderConfig
from epd.layers.weights import Weights
from epd.models import vit
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.recipe import Normalisation

_EPS = 1e-5


class PixtralTower:
    def __init__(
        self,
        config: Settings,
        merge: int,
        decoder: DecoderConfig,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        width, patch = config["hidden_size"], config["patch_size"]
        self._patch: int = patch
        self._merge = merge
        self._normalise = vit.Normaliser(normalisation, kernels)

        tower = weights.under("model.vision_tower")
        filters = tower.read("patch_conv.weight", width, 3, patch, patch)
        self._embed = kernels.linear(vit.patch_filters(filters))
        self._first_norm = vit.rms_norm(tower, "ln_pre", width, _EPS, kernels)
        self._blocks = [
            _block(config, tower.under(f"transformer.layers.{index}"), kernels)
            for index in range(config["num_hidden_layers"])
        ]
        dim = width // config["num_attention_heads"]
        theta = config["rope_parameters"].get("rope_theta", config["rope_theta"])
        frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        self._frequencies = frequencies.view(-1, 2).T  # rows and columns take them in turn

        projector, out = weights.under("model.multi_modal_projector"), decoder.width
        self._last_norm = vit.rms_norm(projector, "norm", width, decoder.norm.eps, kernels)
        merger = projector.matrix("patch_merger.merging_layer", width, width * merge**2)
        self._merger = linear(kernels, merger)
        self._up = linear(kernels, projector.matrix("linear_1", out, width), "gelu")
        self._down = linear(kernels, projector.matrix("linear_2", out, out))

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        shapes = [vit.shape_of(part.pixels, self._patch) for part in parts]
        lengths = [math.prod(shape) for shape in shapes]
        patches = [vit.squares(self._normalise(part.pixels), self._patch) for part in parts]
        x = self._first_norm(self._embed(torch.cat(patches)))
        rotation = vit.axial_rotation(shapes, self._frequencies, x.device)
        for block in self._blocks:
            x = block(x, lengths, rotation)
        grids = zip(self._last_norm(x).split(lengths), shapes, strict=True)
        tokens = [vit.squares(grid.view(1, *shape, -1), self._merge) for grid, shape in grids]
        # The merger's inputs are ordered by channel first, and then by place in the square.
        by_channel = torch.cat(tokens).unflatten(1, (self._merge**2, -1)).mT.flatten(1)
        x = self._down(self._up(self._merger(by_channel)))
        return torch.split(x, [len(each) for each in tokens])


def _block(config: Settings, weights: Weights, kernels: Kernels) -> vit.Block:
    width, inner = config["hidden_size"], config["intermediate_size"]
    attention, mlp = weights.under("attention"), weights.under("feed_forward")
    *qkv, out = (attention.matrix(f"{name}_proj", width, width) for name in "qkvo")
    gate, up = (mlp.matrix(f"{name}_proj", inner, width) for name in ("gate", "up"))
    return vit.Block(
        kernels=kernels,
        heads=config["num_attention_heads"],
        attention_norm=vit.rms_norm(weights, "attention_norm", width, _EPS, kernels),
        qkv=linear(kernels, Matrix.fuse(*qkv)),
        out=linear(kernels, out),
        mlp_norm=vit.rms_norm(weights, "ffn_norm", width, _EPS, kernels),
        up=linear(kernels, gate, config["hidden_act"], up),
        down=linear(kernels, mlp.matrix("down_proj", width, inner)),
    )
