"""A loaded language model: embeddings, the program that its layers emitted, and the head."""

from collections.abc import Callable, Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from epd.kernels import ops
from epd.kernels.device import upload
from epd.kernels.lora_slots import LoraSlots
from epd.kernels.ops import Cache, Caches
from epd.kernels.program import Program
from epd.kernels.reference import Kernels
from epd.layers.embedding import across_ranks
from epd.layers.graph import Graph, ModelInput
from epd.layers.linear import linear
from epd.layers.ranks import Ranks
from epd.layers.recorder import Recorder
from epd.layers.stack import DecoderConfig
from epd.layers.weights import Weights

# For each of `Decoder.programs`, what is to run in its place.
Replacements = Mapping[Program, Callable[[dict[ops.Value, Tensor], Caches], None]]


class Decoder:
    """Each tensor-parallel rank holds a share of every matrix, and of the vocabulary."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        kernels: Kernels,
        ranks: Ranks,
        lora: LoraSlots | None = None,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.ranks = ranks
        self.lora = lora
        body = weights.under("model.language_model")
        shape = config.vocab_size, config.width
        tokens = ranks.share(config.vocab_size)
        table = body.read("embed_tokens.weight", *shape)[tokens]
        if config.tied_embeddings and not weights.has_matrix("lm_head"):
            lookup, self.head = kernels.tied(table)
        else:
            lookup = kernels.lookup(table)
            self.head = linear(kernels, weights.matrix("lm_head", *shape).rows(tokens))
        self._lookup = across_ranks(lookup, config.vocab_size, ranks)
        del table  # it maps the file, whose pages count as this process's while it does
        self.final_gain = kernels.place(config.norm.gain(body, "norm", config.width))

        graph = Graph(kernels, ranks, lora, len(config.layers))
        x, *features = graph.inputs(self.embed, *[config.width] * (1 + config.deepstack))
        self._hidden = config.emit(graph, body, x, features)
        self._input_functions = graph.input_functions
        self.program = Program(kernels, graph.ops, [self._hidden])
        self._halves = _split_after_last_store(kernels, graph.ops, self._hidden)
        self.recorder: Recorder | None = None  # if set, it runs the steps that sample every row

    @property
    def programs(self) -> Sequence[Program]:
        """The programs that a call with `rows` runs."""
        return self._halves or [self.program]

    def __call__(
        self,
        step: ModelInput,
        caches: Caches,
        rows: Sequence[int] | None,
        replacements: Replacements | None = None,
    ) -> Tensor:
        """Run a step's tokens through the layers, which update `caches`.

        Returns the float32 logits of `rows`, or of every row for None.
        """
        tensors: dict[ops.Value, Tensor] = {}
        for function, values in self._input_functions:
            tensors.update(zip(values, function(step), strict=True))
        if rows is None:
            (self.recorder or self.program)(tensors, caches)
            return self._logits(tensors[self._hidden])
        chosen = upload(rows, self.kernels.device)
        first, *others = (replacements[p] if replacements else p for p in self.programs)
        first(tensors, caches)
        if not others:
            return self._logits(tensors[self._hidden][chosen])
        [rest] = others
        if not rows:
            return chosen.new_empty(0, self.config.vocab_size).float()
        tensors = {value: tensor[chosen] for value, tensor in tensors.items()}
        rest(tensors, {name: Cache(c.pool, c.batch.select(rows)) for name, c in caches.items()})
        return self._logits(tensors[self._hidden])

    def embed(self, step: ModelInput) -> list[Tensor]:
        """The rows' embeddings, and then their deep-stack features, which are zero for text."""
        x = self._lookup(self.config.embedded_ids(step.token_ids))
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        tensors = [x, *(x.new_zeros(x.shape) for _ in range(self.config.deepstack))]
        if media := step.media:
            parts = media.embeddings.to(x.dtype).split(self.config.width, dim=1)
            for tensor, part in zip(tensors, parts, strict=True):
                tensor[media.rows] = part
        return tensors

    def _logits(self, x: Tensor) -> Tensor:
        logits = self.head(self.kernels.rms_norm(x, self.final_gain, self.config.norm.eps)).float()
        if cap := self.config.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        if self.ranks.size == 1:
            return logits
        vocabulary = self.config.vocab_size
        padding = -(-vocabulary // self.ranks.size) - logits.shape[1]
        return self.ranks.join(F.pad(logits, (0, padding)))[:, :vocabulary]


def _split_after_last_store(
    kernels: Kernels, program: list[ops.Op], hidden: ops.Value
) -> tuple[Program, Program] | None:
    """For a model whose last layers read the KV of earlier ones: the program in two parts.

    No later token depends on the second part, so it need run only for the rows that are sampled.
    """
    mixers = [(n, op) for n, op in enumerate(program) if isinstance(op, ops.MIXERS)]
    last = max(n for n, op in mixers if isinstance(op, ops.DeltaRule) or op.options.stores)
    if last == mixers[-1][0]:
        return None
    storing, rest = program[: last + 1], program[last + 1 :]
    return Program(kernels, storing, ops.inputs_of(rest)), Program(kernels, rest, [hidden])
