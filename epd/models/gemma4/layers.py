"""What Gemma 4's decoder computes beyond Gemma 3's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from epd.layers.experts import Experts
from epd.layers.stack import DecoderConfig
from epd.layers.weights import Weights
from epd.models.gemma3.decoder import GemmaLayer

if TYPE_CHECKING:
    from torch import Tensor

    from epd.kernels.ops import CacheLayer, Value
    from epd.layers.graph import Graph, ModelInput


@dataclass(frozen=True)
class Gemma4Layer(GemmaLayer):
    experts: Experts | None = None  # beside the MLP, which every token takes

    @property
    def row_parallel(self) -> dict[str, int]:
        routed = self.experts.row_parallel_under("experts") if self.experts else {}
        return super().row_parallel | routed

    def emit(
        self,
        graph: "Graph",
        weights: Weights,
        x: "Value",
        cache: "CacheLayer",
        own_input: "Value | None" = None,
    ) -> "Value":
        """`own_input` is the E models' embedding of each token for this layer."""
        x = graph.add(x, self.attend(graph, weights, x, cache))
        last = self.feed(graph, weights, x)
        if own_input is not None:
            x = graph.add(x, last)
            last = self._gated_input(graph, weights, x, own_input)
        return graph.add(x, last, scale=float(weights.read("layer_scalar", 1)))

    def unnormed_feed(self, graph: "Graph", weights: Weights, x: "Value") -> "Value":
        dense = super().unnormed_feed(graph, weights, x)
        if not self.experts:
            return dense
        dense = self.norm.emit(graph, weights, "post_feedforward_layernorm_1", dense)
        routed = self._routed(graph, weights, x, self.experts)
        routed = self.norm.emit(graph, weights, "post_feedforward_layernorm_2", routed)
        return graph.add(dense, routed)

    def _routed(self, graph: "Graph", weights: Weights, x: "Value", experts: Experts) -> "Value":
        router = weights.under("router")
        gain = router.read("scale", x.width).float() * x.width**-0.5
        matrix = router.matrix("proj", experts.count, x.width)
        logits = graph.linear(graph.norm(x, gain, self.norm.eps), matrix)
        normed = self.norm.emit(graph, weights, "pre_feedforward_layernorm_2", x)
        scales = router.read("per_expert_scale", experts.count)
        share = experts.emit_share(graph, weights.under("experts"), normed, logits, scales)
        return graph.all_reduce(share)

    def _gated_input(self, graph: "Graph", weights: Weights, x: "Value", own: "Value") -> "Value":
        """These matrices are so small that every rank has them whole, and saves an all-reduce."""
        gate = weights.matrix("per_layer_input_gate", own.width, x.width)
        gated = graph.multiply(graph.linear(x, gate, activation="gelu_tanh"), own)
        out = graph.linear(gated, weights.matrix("per_layer_projection", x.width, own.width))
        return self.norm.emit(graph, weights, "post_per_layer_input_norm", out)


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(DecoderConfig):
    layers: tuple[Gemma4Layer, ...]
    per_layer_width: int  # of the E models' embeddings for each layer, or else 0
    placeholder_ids: tuple[int, ...]
    pad_id: int

    def embedded_ids(self, token_ids: "Tensor") -> "Tensor":
        """Placeholders are looked up as padding. That shows in the embeddings for each layer."""
        for placeholder in self.placeholder_ids:
            token_ids = token_ids.masked_fill(token_ids == placeholder, self.pad_id)
        return token_ids

    def emit(
        self, graph: "Graph", weights: Weights, x: "Value", features: "list[Value]"
    ) -> "Value":
        embeddings, looked_up = x, self._look_up_for_each_layer(graph, weights)
        for index, layer in enumerate(self.layers):
            own = None
            if looked_up:
                projected = self._project_for_layer(graph, weights, embeddings, index)
                own = graph.add(projected, looked_up[index], scale=2**-0.5)
            x = layer.emit(graph, weights.under(f"layers.{index}"), x, self.cache_layer(index), own)
        return x

    def _look_up_for_each_layer(self, graph: "Graph", weights: Weights) -> Sequence["Value"]:
        from epd.layers.embedding import across_ranks

        count, width = len(self.layers), self.per_layer_width
        if not width:
            return ()
        table = weights.read("embed_tokens_per_layer.weight", self.vocab_size, count * width)
        own_rows = graph.kernels.lookup(table[graph.ranks.share(self.vocab_size)])
        lookup = across_ranks(own_rows, self.vocab_size, graph.ranks)

        def by_layer(step: "ModelInput") -> Sequence["Tensor"]:
            rows = lookup(self.embedded_ids(step.token_ids)).mul_(width**0.5)
            return rows.view(-1, count, width).transpose(0, 1).contiguous().unbind()

        return graph.inputs(by_layer, *[width] * count)

    def _project_for_layer(
        self, graph: "Graph", weights: Weights, embeddings: "Value", index: int
    ) -> "Value":
        """A product for each layer, so that a layer that prefill skips costs nothing here."""
        count, width = len(self.layers), self.per_layer_width
        matrix = weights.matrix("per_layer_model_projection", count * width, self.width)
        projected = graph.linear(embeddings, matrix.rows(slice(index * width, (index + 1) * width)))
        gain = self.norm.gain(weights, "per_layer_projection_norm", width)
        # The model divides by the root of its width before this norm, which only changes the eps.
        return graph.norm(projected, gain, self.norm.eps * self.width)
