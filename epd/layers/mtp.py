"""A checkpoint's own layer for multi-token prediction, as Qwen3.5 stores it under `mtp`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from epd.kernels import ops
from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.program import Program
from epd.layers.attention import Attention
from epd.layers.decoder import Decoder
from epd.layers.draft_copy import draft_head, head_bytes
from epd.layers.graph import Graph, ModelInput
from epd.layers.stack import Layer
from epd.layers.weights import Weights
from epd.protocol.prompt import BLOCK_SIZE, blocks_for

_WINDOW = 1024  # tokens that the layer attends to
_RING = blocks_for(_WINDOW + 64) + 1  # a sequence's blocks: the window, and a pass or its drafts
_CACHE = ops.CacheLayer("mtp", 0)


def mtp_bytes(decoder: Decoder, weights: Weights, sequences: int) -> int | None:
    """What an `MtpLayer` would take, at most. None if there is none, or the decoder is split."""
    layer, kernels = decoder.config.mtp_layer, decoder.kernels
    if not (layer and weights.has_matrix("mtp.fc") and decoder.ranks.size == 1):
        return None
    nbytes = math.prod(_pool_shape(layer, sequences)) * kernels.dtype.itemsize + head_bytes(decoder)
    widest = 1 if kernels.int8 else kernels.dtype.itemsize
    for name in (name for name in weights.readers if name.startswith("mtp.")):
        stored = getattr(torch, weights.dtype(name))
        is_plain = stored.is_floating_point and stored.itemsize > 1
        nbytes += math.prod(weights.shape(name)) * (widest if is_plain else stored.itemsize)
    return int(nbytes)


class MtpLayer:
    """It shares the decoder's embeddings, and draws through a four-bit copy of its head."""

    def __init__(self, decoder: Decoder, weights: Weights, sequences: int) -> None:
        """For a decoder that has `mtp_bytes`. It has KV for so many `sequences` at a time."""
        config, kernels = decoder.config, decoder.kernels
        layer, norm, width = cast(Layer, config.mtp_layer), config.norm, config.width
        self.kernels = kernels
        self.nbytes = mtp_bytes(decoder, weights, sequences) or 0
        self._decoder = decoder
        weights = weights.under("mtp")
        self._embedding_gain, self._hidden_gain, final_gain = (
            kernels.place(norm.gain(weights, name, width))
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        graph, self._joined = Graph(kernels, decoder.ranks), ops.Value(2 * width)
        x = graph.linear(self._joined, weights.matrix("fc", width, 2 * width))
        windowed = replace(layer, mixer=replace(cast(Attention, layer.mixer), window=_WINDOW))
        x = windowed.emit(graph, weights.under("layers.0"), x, _CACHE)
        self._output = graph.norm(x, final_gain, norm.eps)
        self._input_functions = graph.input_functions
        self._program = Program(kernels, graph.ops, [self._output])
        self._pool = torch.zeros(_pool_shape(layer, sequences), dtype=kernels.dtype)
        self.head = draft_head(decoder, final_gain)

    def from_decoder(self, hidden: Tensor) -> Tensor:
        """The layer's input, from the output of the decoder's last layer."""
        return self._norm(hidden, self._decoder.final_gain)

    def slice(self, ring: int, start: int, length: int) -> SequenceSlice:
        """Rows of sequence number `ring`. Its blocks are reused as they leave the window."""
        blocks = list(range(ring * _RING, (ring + 1) * _RING))
        return SequenceSlice(start, length, blocks * -(-blocks_for(start + length) // _RING))

    def __call__(self, step: ModelInput, hidden: Tensor, slices: Sequence[SequenceSlice]) -> Tensor:
        """`hidden` is for the token before each of `step`, from the decoder or from this layer.

        The result goes into `head`, and is the `hidden` for the token that it predicts.
        """
        embeddings = self._norm(self._decoder.embed(step)[0], self._embedding_gain)
        tensors = {self._joined: torch.cat([embeddings, self._norm(hidden, self._hidden_gain)], 1)}
        for function, values in self._input_functions:
            tensors.update(zip(values, function(step), strict=True))
        cache = ops.Cache(self._pool, PagedBatch(slices, self.kernels.device))
        self._program(tensors, {_CACHE.group: cache})
        return tensors[self._output]

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, gain, self._decoder.config.norm.eps)


def _pool_shape(layer: Layer, sequences: int) -> tuple[int, ...]:
    attention = cast(Attention, layer.mixer)
    return sequences * _RING, attention.kv_heads, 1, 2, BLOCK_SIZE, attention.head_dim
