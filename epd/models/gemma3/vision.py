"""Gemma 3's SigLIP tower, and the projector that pools its output for the decoder."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from epd.kernels.reference import Kernels
from epd.layers.norm import RmsNorm
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.recipe import Normalisation
from epd.models.vit import Normaliser, clip_blocks, layer_norm, patch_filters, pooled, squares


class Gemma3Tower:
    def __init__(
        self,
        config: Settings,
        tokens_a_side: int,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        width, patch, eps = config["hidden_size"], config["patch_size"], config["layer_norm_eps"]
        tower, projector = map(weights.under, ("model.vision_tower", "model.multi_modal_projector"))
        self._patch: int = patch
        self._side: int = config["image_size"] // patch
        self._pool = self._side // tokens_a_side
        self._normalise = Normaliser(normalisation, kernels)
        filters, bias = tower.affine("embeddings.patch_embedding", width, 3, patch, patch)
        self._embed = kernels.linear(patch_filters(filters), bias)
        table = tower.read("embeddings.position_embedding.weight", self._side**2, width)
        self._positions = kernels.place(table)
        self._blocks = clip_blocks(config, config["num_hidden_layers"], "gelu_tanh", tower, kernels)
        self._norm = layer_norm(tower, "post_layernorm", width, eps, kernels)
        gain = kernels.place(RmsNorm(eps, offset=1.0).gain(projector, "mm_soft_emb_norm", width))
        self._token_norm = partial(kernels.rms_norm, weight=gain, eps=eps)
        matrix = projector.read("mm_input_projection_weight", width, output_width)
        self._project = kernels.linear(matrix.T.contiguous())

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        count, length = len(parts), self._side**2
        pixels = torch.cat([self._normalise(part.pixels) for part in parts])
        x = self._embed(squares(pixels, self._patch))
        x.view(count, length, -1).add_(self._positions)
        for block in self._blocks:
            x = block(x, [length] * count)
        tokens = pooled(self._norm(x).view(count, self._side, self._side, -1), self._pool)
        return self._project(self._token_norm(tokens.to(x.dtype))).chunk(count)
