"""A language model as a list of layers. These are descriptions: they need no torch to exist."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from epd.errors import ConfigError
from epd.layers.attention import Attention
from epd.layers.caches import CacheGroup, PagedKv, RecurrentState, SharedKv, group_caches
from epd.layers.norm import RmsNorm
from epd.layers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import CacheLayer, Value
    from epd.layers.graph import Graph

_MOST_RANKS = 256


class Mixer(Protocol):
    """The part of a layer through which a token learns of other tokens."""

    @property
    def cache(self) -> PagedKv | RecurrentState | SharedKv: ...

    @property
    def bidirectional(self) -> bool:
        """Whether an image's tokens see the later tokens of their image."""

    @property
    def row_parallel(self) -> dict[str, int]:
        """The modules whose inputs the ranks divide, with the number of those inputs."""

    def splits_over(self, ranks: int) -> bool:
        """Whether the mixer can be split over this number of tensor-parallel ranks."""

    def emit(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        """Read the weights of one layer, and write the mixer's operations into `graph`."""


class FeedForward(Protocol):
    @property
    def row_parallel(self) -> dict[str, int]: ...

    def emit(self, graph: "Graph", weights: Weights, x: "Value") -> "Value": ...


@dataclass(frozen=True)
class Layer:
    """The usual pre-norm layer. A family with another arrangement overrides `emit`."""

    mixer: Mixer
    feed_forward: FeedForward
    norm: RmsNorm

    @property
    def row_parallel(self) -> dict[str, int]:
        return self.mixer.row_parallel | self.feed_forward.row_parallel

    def emit(self, graph: "Graph", weights: Weights, x: "Value", cache: "CacheLayer") -> "Value":
        normed = self.norm.emit(graph, weights, "input_layernorm", x)
        x = graph.add(x, self.mixer.emit(graph, weights, normed, cache))
        normed = self.norm.emit(graph, weights, "post_attention_layernorm", x)
        return graph.add(x, self.feed_forward.emit(graph, weights, normed))


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    width: int
    context: int
    layers: tuple[Layer, ...]
    norm: RmsNorm  # after the last layer
    tied_embeddings: bool = False
    embedding_scale: float = 1.0  # on the embeddings of text, and not on those of media
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    deepstack: int = 0  # leading layers after which media rows get further features
    mtp_layer: Layer | None = None  # drafts tokens, if the checkpoint has its weights

    @property
    def embedding_width(self) -> int:
        """Deep-stack features travel beside the embeddings, in the same rows."""
        return self.width * (1 + self.deepstack)

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_caches([layer.mixer.cache for layer in self.layers])

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether any layer has a state that each token overwrites."""
        return any(isinstance(group.spec, RecurrentState) for group in self.cache_groups)

    @cached_property
    def uses_mrope(self) -> bool:
        mixers = (layer.mixer for layer in self.layers)
        return any(isinstance(mixer, Attention) and mixer.rope.axes for mixer in mixers)

    @cached_property
    def bidirectional(self) -> bool:
        """Whether an image must be computed in one step, since its tokens see each other."""
        return any(layer.mixer.bidirectional for layer in self.layers)

    @cached_property
    def rank_counts(self) -> list[int]:
        """The tensor-parallel sizes that the heads allow."""
        mixers = {layer.mixer for layer in self.layers}
        return [n for n in range(1, _MOST_RANKS) if all(m.splits_over(n) for m in mixers)]

    def check_ranks(self, size: int) -> None:
        if size not in self.rank_counts:
            raise ConfigError(
                f"tensor_parallel_size {size} does not divide the model's heads and KV heads. "
                f"These sizes do: {', '.join(map(str, self.rank_counts))}."
            )

    def cache_layer(self, index: int) -> "CacheLayer":
        """The group, and the place within the group, of the cache that layer `index` reads."""
        from epd.kernels.ops import CacheLayer

        declared = self.layers[index].mixer.cache
        owner = declared.layer if isinstance(declared, SharedKv) else index
        group = next(group for group in self.cache_groups if owner in group.layers)
        return CacheLayer(group.name, group.layers.index(owner))

    def embedded_ids(self, token_ids: "Tensor") -> "Tensor":
        """The rows of the embedding table that stand for these tokens."""
        return token_ids

    def emit(
        self, graph: "Graph", weights: Weights, x: "Value", features: "list[Value]"
    ) -> "Value":
        """From the embeddings `x` through every layer. `features` are the deep-stack ones."""
        for index, layer in enumerate(self.layers):
            x = layer.emit(graph, weights.under(f"layers.{index}"), x, self.cache_layer(index))
            if index < len(features):
                x = graph.add(x, features[index])
        return x
