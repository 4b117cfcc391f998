"""Other kinds of model, weight and step. Each must give transformers' logprobs.

Prefill and decode are apart, so that each kind of cache is handed over too. These models have too
few layers for their speed to mean anything.
"""

import shutil
from contextlib import contextmanager

from epd.config_speculation import SpeculativeConfig
from epd.models.adapter import read_adapter
from epd.protocol.messages import Failed, LoadLora
from gpu_check import formats, shapes, stages
from gpu_check.peer import Transformers
from gpu_check.workload import with_prompt, workload

_FP8_BOUND = 0.3  # a GPU with FP8 products rounds the activations too, and transformers does not
_INT4_BOUND = 0.02  # on a CPU, int4 also rounds the other matrices to eight bits


@contextmanager
def serving(options, report, shape, pack=None, **settings):
    """Yields the workload, transformers' model, and epd's stages on the same weights."""
    work = workload(options, f"{report.part}-model")
    work.save(model := work.seeded(shape(work)))
    if pack:
        formats.quantize(model, work.folder, pack)
    shares, pool = {"P": 0.5, "D": 0.5}, work.scale.small_pool_bytes
    with stages.relay(work, report, shares, kv_cache_bytes=pool, **settings) as relay:
        yield work, model, relay
    shutil.rmtree(work.folder)


def _answers(work, relay):
    """Each text alone, then all at once, and then again from the prefix cache."""
    asks = stages.one_by_one(relay, work.texts())
    asks += stages.answered(relay, with_prompt(work.texts()[::-1], cache_salt="together"))
    return asks + stages.answered(relay, work.texts())


def _compare(options, report, shape, pack=None, **check):
    with serving(options, report, shape, pack) as (work, model, relay):
        Transformers(work, model).check(report, _answers(work, relay), **check)


def hybrid(options, report):
    _compare(options, report, shapes.hybrid)


def windowed(options, report):
    _compare(options, report, shapes.windowed)


def experts(options, report):
    _compare(options, report, shapes.experts)


def fp8(options, report):
    for name, pack in ("blocks", formats.fp8_blocks), ("channels", formats.fp8_channels):
        name = f"logprobs with scales for {name}"
        _compare(options, report, shapes.dense, pack, name=name, rounded=_FP8_BOUND)


def four_bit(options, report):
    _compare(options, report, shapes.dense, formats.gptq, name="logprobs with GPTQ")
    with serving(options, report, shapes.dense, quantization="int4") as (work, model, relay):
        formats.round_as_int4(model)
        asks = _answers(work, relay)
        Transformers(work, model).check(report, asks, "logprobs with int4", exact=_INT4_BOUND)


def adapters(options, report):
    """Two adapters and the base model, in the same steps."""
    settings = {"enable_lora": True, "max_loras": 2, "max_lora_rank": formats.RANK}
    with serving(options, report, shapes.dense, **settings) as (work, model, relay):
        groups = {"no adapter": ({}, work.texts())}
        for seed in 1, 2:
            pairs = formats.write_adapter(model, folder := work.folder / f"adapter{seed}", seed)
            adapter = read_adapter(str(folder), work.family(), formats.RANK)
            _load(relay, adapter)
            groups[f"adapter {seed}"] = pairs, with_prompt(work.texts(), lora=adapter.digest)
        stages.answered(relay, [ask for _, asks in groups.values() for ask in asks])
        for name, (pairs, asks) in groups.items():
            with formats.adapted(pairs):
                Transformers(work, model).check(report, asks, f"logprobs with {name}")


def _load(relay, adapter):
    for pipeline in relay.pipelines:
        pipeline.handle(LoadLora("load", adapter))
        for event in pipeline.settle():
            if isinstance(event, Failed):
                raise event.error


def speculation(options, report):
    """A bias leaves a likely token and a less likely one, so some drafts are right and some wrong.

    A wrong draft must leave no trace in KV, and none in a recurrent state.
    """
    drafting = SpeculativeConfig(num_speculative_tokens=3)
    for shape in shapes.dense, shapes.hybrid:
        with serving(options, report, shape, speculative_config=drafting) as (work, model, relay):
            settings = {"temperature": 2, "logit_bias": {1: 100, 2: 97}, "logprobs": 0}
            for first in range(0, 30, 3):  # a GPU drafts only for text that it has guessed well
                asks = [work.text(seed, 9, 48, **settings) for seed in range(first, first + 3)]
                asks = stages.answered(relay, asks)
                counts = relay.stages["D"].counts().stages["decode"]
                if is_mixed := 0 < counts.accepted < counts.drafted:
                    break
            Transformers(work, model).check(report, asks, f"logprobs of a {shape.__name__} model")
            text = f"{counts.accepted} of {counts.drafted} accepted"
            report.check(f"drafts of a {shape.__name__} model", is_mixed, text)
