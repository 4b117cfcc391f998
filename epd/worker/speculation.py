"""Choose a worker's sources of drafts."""

import logging
from collections.abc import Callable
from functools import partial

from epd.config import Config
from epd.engine.runner import Runner
from epd.engine.speculation.copy_model import CopyModel
from epd.engine.speculation.draft_model import DraftModel
from epd.engine.speculation.mtp_model import MtpModel
from epd.engine.speculation.speculator import Speculator
from epd.errors import ModelError
from epd.layers.decoder import Decoder
from epd.layers.draft_copy import DraftCopy, draft_bytes
from epd.layers.mtp import MtpLayer, mtp_bytes
from epd.layers.recorder import Recorder
from epd.layers.weights import Weights
from epd.worker.budget import room_for_draft
from epd.worker.rank_context import RankContext
from epd.worker.sizing import MemoryReserve, memory_of

logger = logging.getLogger(__name__)

_LEAST_COPY_BYTES = 16 << 20  # a smaller model's step is mostly Python, which a copy also needs
_CPU_SEQUENCES, _CPU_ROWS = 8, 32  # the most in a step with drafts
_GPU_SEQUENCES, _GPU_ROWS = 64, 128

DraftWeights = MtpLayer | DraftCopy


def load_draft_weights(
    config: Config, rank: RankContext, decoder: Decoder, weights: Weights, reserve: MemoryReserve
) -> DraftWeights | None:
    """The checkpoint's own draft layer, or else a copy of the decoder, or neither.

    Call this before the KV pool is sized, so that they count as memory in use.
    """
    if not (_drafts(config, rank) and rank.on_cpu) or config.speculative_config.method == "ngram":
        return None
    loaders: list[tuple[int, Callable[[], DraftWeights]]] = []
    if nbytes := mtp_bytes(decoder, weights, _CPU_SEQUENCES):
        loaders.append((nbytes, partial(MtpLayer, decoder, weights, _CPU_SEQUENCES)))
    if (nbytes := draft_bytes(decoder) or 0) >= _LEAST_COPY_BYTES:
        loaders.append((nbytes, partial(DraftCopy, decoder)))
    for nbytes, load in loaders:
        if nbytes > room_for_draft(config, rank.role, memory_of(config, rank, reserve)):
            logger.info("%s has no %d MiB to spare for a draft model.", rank.id, nbytes >> 20)
            continue
        try:
            return load()
        except ModelError as error:
            logger.warning("%s serves without the checkpoint's draft layer. %s", rank.id, error)
    return None


def speculator_for(
    config: Config, rank: RankContext, runner: Runner, weights: DraftWeights | None
) -> Speculator | None:
    if not _drafts(config, rank):
        return None
    settings, decoder = config.speculative_config, runner.decoder
    if not rank.on_cpu:
        return Speculator(settings, runner, _GPU_SEQUENCES, _GPU_ROWS, clock=None)
    model: DraftModel | None = None
    if isinstance(weights, DraftCopy):
        model = CopyModel(weights, runner)
    elif weights:
        model = MtpModel(weights)
    if decoder.ranks.size == 1 and (decoder.config.is_recurrent or isinstance(model, MtpModel)):
        decoder.recorder = Recorder(decoder.program, _CPU_ROWS)
    return Speculator(settings, runner, _CPU_SEQUENCES, _CPU_ROWS, model)


def _drafts(config: Config, rank: RankContext) -> bool:
    return "D" in rank.role and config.speculative_config.num_speculative_tokens > 0
