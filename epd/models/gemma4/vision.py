"""Gemma 4's vision transformer, which takes a picture of any shape."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.kernels.device import upload
from epd.kernels.ops import Rotation
from epd.kernels.reference import ACTIVATIONS, Kernels
from epd.layers.linear import linear
from epd.layers.matrix import Matrix
from epd.layers.rope import Rope
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.recipe import Normalisation
from epd.models.vit import Normaliser, Shape, axial_rotation, pooled, rms_norm, shape_of, squares

Function = Callable[[Tensor], Tensor]


class Gemma4Tower:
    def __init__(
        self,
        config: Settings,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        width, tower = config["hidden_size"], weights.under("model.vision_tower")
        self._patch: int = config["patch_size"]
        self._pool: int = config["pooling_kernel_size"]
        # The tower itself moves its input from between 0 and 1 to between -1 and 1.
        scale, shift = normalisation.scale, normalisation.shift
        centred = Normalisation(tuple(2 * n for n in scale), tuple(2 * n - 1 for n in shift))
        self._normalise = Normaliser(centred, kernels)
        embedder, places = tower.under("patch_embedder"), config["position_embedding_size"]
        self._embed = linear(kernels, embedder.matrix("input_proj", width, 3 * self._patch**2))
        tables = embedder.read("position_embedding_table", 2, places, width)
        self._by_column, self._by_row = map(kernels.lookup, tables)
        rope = Rope(config["head_dim"] // 2, config["rope_theta"])
        self._frequencies = rope.frequencies().expand(2, -1)
        self._blocks = [
            _Block(config, tower.under(f"encoder.layers.{index}"), kernels)
            for index in range(config["num_hidden_layers"])
        ]
        self._standard: list[Tensor] = []
        if config.get("standardize"):
            stored = (tower.read(name, width) for name in ("std_bias", "std_scale"))
            self._standard = [each.to(kernels.device, torch.float32, copy=True) for each in stored]
        self._project = token_projection(config, width, output_width, weights, kernels)

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        x, grids = patches_of(parts, self._patch, self._normalise)
        places, lengths = places_in(grids, x.device), [rows * columns for rows, columns in grids]
        x = self._embed(x, residual=self._by_column(places[:, 0]) + self._by_row(places[:, 1]))
        rotation = axial_rotation(grids, self._frequencies, x.device)
        for block in self._blocks:
            x = block(x, lengths, rotation)
        pictures = zip(x.split(lengths), grids, strict=True)
        tokens = torch.cat([pooled(own.view(1, *grid, -1), self._pool) for own, grid in pictures])
        tokens *= x.shape[1] ** 0.5  # in float32, since this can be beyond float16's range
        if self._standard:
            tokens = (tokens - self._standard[0]) * self._standard[1]
        return torch.split(self._project(tokens), [length // self._pool**2 for length in lengths])


class _Block:
    def __init__(self, config: Settings, weights: Weights, kernels: Kernels) -> None:
        width, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        self._kernels, self._weights, self._config = kernels, weights, config
        self._heads: int = config["num_attention_heads"]
        self._norms = [
            rms_norm(weights, f"{name}_layernorm", width, config["rms_norm_eps"], kernels)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]
        q, k, v = (self._matrix(f"self_attn.{n}_proj", self._heads * dim, width) for n in "qkv")
        q_gain, k_gain = (weights.read(f"self_attn.{n}_norm.weight", dim).float() for n in "qk")
        paired = _paired(torch.arange(q.outputs), dim)
        self._qkv = [
            self._clipped("self_attn.q_proj", q.rows(paired)),
            self._clipped("self_attn.k_proj", k.rows(paired)),
            self._clipped("self_attn.v_proj", v),
        ]
        # The model does not scale its scores, so the queries undo what the kernels do.
        gains = _paired(q_gain, dim) * dim**0.5, _paired(k_gain, dim), torch.ones_like(k_gain)
        self._head_norms = list(map(self._head_norm, gains))
        self._out = self._linear("self_attn.o_proj", width, self._heads * dim)
        self._gated = self._gated_linear(inner, width)
        self._down = self._linear("mlp.down_proj", width, inner)

    def __call__(self, x: Tensor, lengths: Sequence[int], rotation: Rotation) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        pace, normed = self._kernels.pace, before_attention(x)
        pace()
        each = zip(self._qkv, self._head_norms, strict=True)
        qkv = torch.cat([norm(project(normed)) for project, norm in each], dim=1)
        pace()
        attended = self._kernels.vision_attention(qkv, self._heads, lengths, rotation)
        x = after_attention(self._out(attended)).add_(x)
        pace()
        hidden = self._gated(before_mlp(x))
        pace()
        return after_mlp(self._down(hidden)).add_(x)

    def _head_norm(self, gain: Tensor) -> Function:
        kernels, gain, eps = self._kernels, self._kernels.place(gain), self._config["rms_norm_eps"]
        return lambda x: kernels.rms_norm(x.view(-1, len(gain)), gain, eps).view(x.shape)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._weights.matrix(f"{name}.linear", outputs, inputs)

    def _linear(self, name: str, outputs: int, inputs: int) -> Function:
        return self._clipped(name, self._matrix(name, outputs, inputs))

    def _gated_linear(self, outputs: int, inputs: int) -> Function:
        names = "mlp.gate_proj", "mlp.up_proj"
        if not self._config.get("use_clipped_linears"):
            gate_matrix, up_matrix = (self._matrix(name, outputs, inputs) for name in names)
            return linear(self._kernels, gate_matrix, "gelu_tanh", up_matrix)
        gate, up = (self._linear(name, outputs, inputs) for name in names)
        return lambda x: ACTIVATIONS["gelu_tanh"](gate(x)).mul_(up(x))

    def _clipped(self, name: str, matrix: Matrix) -> Function:
        """The E models clamp what goes into each product, and what comes out."""
        project = linear(self._kernels, matrix)
        if not self._config.get("use_clipped_linears"):
            return project
        inputs, outputs = (
            [float(self._weights.read(f"{name}.{side}_{end}")) for end in ("min", "max")]
            for side in ("input", "output")
        )
        return lambda x: project(x.clamp(*inputs)).clamp_(*outputs)


def _paired(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows so that the rotary pairs are (i, i + head_dim / 2), as in kernels.

    The model pairs within each half of a head: the first turns by column, and the second by row.
    `axial_rotation` has the rows first. Scores do not change if queries and keys are ordered alike.
    """
    quarters: Tensor = rows.unflatten(0, (-1, 2, 2, head_dim // 4))
    return quarters.flip(1).transpose(1, 2).flatten(0, 3)


def patches_of(
    parts: Sequence[PartPixels], side: int, normalise: Normaliser
) -> tuple[Tensor, list[Shape]]:
    """A row for each square of pixels, and each part's rows and columns of squares."""
    grids = [shape_of(part.pixels, side) for part in parts]
    return torch.cat([squares(normalise(part.pixels), side) for part in parts]), grids


def places_in(grids: Sequence[Shape], device: torch.device) -> Tensor:
    """The column and the row of each square, [square, 2]."""
    each = [torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids]
    return upload(torch.cat(each).flip(1).numpy(), device)


def token_projection(
    config: Settings, width: int, output_width: int, weights: Weights, kernels: Kernels
) -> Function:
    """From a tower's tokens to the decoder's embeddings."""
    name, eps = "model.embed_vision.embedding_projection", config["rms_norm_eps"]
    project = linear(kernels, weights.matrix(name, output_width, width))
    return lambda x: project(F.rms_norm(x, (width,), eps=eps).to(kernels.compute))
