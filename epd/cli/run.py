"""`epd run`."""

import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated

from typer import Option

from epd.cli import options

if TYPE_CHECKING:
    from epd.frontend.answer import Delta


def run(
    prompt: Annotated[str, Option(help="The question.")],
    model: options.Model = None,
    image: Annotated[list[str] | None, Option(help="A file or URL; may be repeated.")] = None,
    video: Annotated[list[str] | None, Option(help="A file or URL; may be repeated.")] = None,
    low_detail: options.LowDetail = False,
    max_tokens: Annotated[int | None, Option(help="The longest answer.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    reasoning_effort: options.ReasoningEffort = None,
    topology: options.Topology = None,
    config_file: options.ConfigFile = None,
    address: options.Address = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    max_model_len: options.MaxModelLen = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    mm_processor_kwargs: options.MmProcessorKwargs = None,
    allowed_media_domains: options.AllowedMediaDomains = None,
    chat_template: options.ChatTemplate = None,
    reasoning_parser: options.ReasoningParser = None,
) -> None:
    """Start the workers, print one answer, and stop. A model's reasoning goes to standard error.

    \b
    Example: epd run --image photo.jpg --prompt "What is in this picture?"
    """
    flags = dict(locals())
    import asyncio

    from epd.cli.settings import command_config
    from epd.cli.signals import stop_on_signals
    from epd.cluster.deployment import DeploymentSpec, deploy
    from epd.config import Config
    from epd.frontend.query import Chat, Message, Query, effort_variables
    from epd.llm.inputs import source_of
    from epd.protocol.sampling import SamplingParams

    config = command_config(
        config_file, **{k: v for k, v in flags.items() if k in Config.model_fields}
    )
    sources = [source_of("image", name, name[:200], low_detail) for name in image or ()]
    sources += [source_of("video", name, name[:200]) for name in video or ()]
    sampling = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    messages, variables = [Message("user", (*sources, prompt))], effort_variables(reasoning_effort)
    query = Query(Chat(messages, template_variables=variables), sampling)

    spec = DeploymentSpec(config)
    asyncio.run(spec.planner.plan(query, spec.context))  # refused before Ray starts

    async def answer() -> None:
        async with deployment.running():
            router = deployment.router
            await _print_answer(router.stream(await router.accept("run", query)))

    with deploy(spec) as deployment:
        stop_on_signals()
        asyncio.run(answer())


async def _print_answer(deltas: "AsyncGenerator[Delta, None]") -> None:
    started = thinking = False
    async with aclosing(deltas):
        async for delta in deltas:
            if delta.reasoning is not None or thinking:
                thinking = delta.reasoning is not None
                print(delta.reasoning if thinking else "\n", end="", file=sys.stderr, flush=True)
            print(text := delta.text if started else delta.text.lstrip(), end="", flush=True)
            started = started or bool(text)
    print()
