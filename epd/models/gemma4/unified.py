"""What Gemma 4 Unified has in place of a vision transformer."""

from collections.abc import Sequence

from torch import Tensor

from epd.kernels.reference import Kernels
from epd.layers.linear import linear
from epd.layers.weights import Weights
from epd.models.checkpoint import Settings
from epd.models.family import PartPixels
from epd.models.gemma4.vision import patches_of, places_in, token_projection
from epd.models.recipe import Normalisation
from epd.models.vit import Normaliser, layer_norm

_LAYER_NORM_EPS = 1e-5  # torch's default: the config's eps is only for the last norm


class PatchEmbedder:
    """Each square of pixels becomes a token, without seeing any other square."""

    def __init__(
        self,
        config: Settings,
        output_width: int,
        normalisation: Normalisation,
        weights: Weights,
        kernels: Kernels,
    ) -> None:
        self._side: int = config["patch_size"] * config["pooling_kernel_size"]
        width, values = config["mm_embed_dim"], 3 * self._side**2
        own = weights.under("model.embed_vision")
        self._normalise = Normaliser(normalisation, kernels)
        self._pixel_norm = layer_norm(own, "patch_ln1", values, _LAYER_NORM_EPS, kernels)
        self._embed = linear(kernels, own.matrix("patch_dense", width, values, bias=True))
        self._patch_norm = layer_norm(own, "patch_ln2", width, _LAYER_NORM_EPS, kernels)
        tables = own.read("pos_embedding", config["mm_posemb_size"], 2, width)
        self._by_column, self._by_row = map(kernels.lookup, tables.unbind(1))
        self._token_norm = layer_norm(own, "pos_norm", width, _LAYER_NORM_EPS, kernels)
        self._project = token_projection(config, width, output_width, weights, kernels)

    def __call__(self, parts: Sequence[PartPixels]) -> Sequence[Tensor]:
        x, grids = patches_of(parts, self._side, self._normalise)
        x, places = self._patch_norm(self._embed(self._pixel_norm(x))), places_in(grids, x.device)
        x += self._by_column(places[:, 0]) + self._by_row(places[:, 1])
        lengths = [rows * columns for rows, columns in grids]
        return self._project(self._token_norm(x)).split_with_sizes(lengths)
