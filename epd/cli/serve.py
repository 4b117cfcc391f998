"""`epd serve`."""

import os
from typing import Annotated

from typer import Context, Option

from epd.cli import options
from epd.imports import importing


def serve(
    context: Context,
    model: options.Model = None,
    topology: options.Topology = None,
    config_file: options.ConfigFile = None,
    host: Annotated[str | None, Option(help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 takes any free one. [default: 8000]")] = None,
    gateways: Annotated[
        int | None, Option(help="Processes that serve the port. [default: 1]")
    ] = None,
    address: options.Address = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    served_model_name: Annotated[str | None, Option(help="The names that clients use.")] = None,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[
        int | None, Option(help="Per worker. [default: 64; 256 on a GPU]")
    ] = None,
    max_num_batched_tokens: Annotated[str | None, Option(help="Tokens per step.")] = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    mm_processor_kwargs: options.MmProcessorKwargs = None,
    limit_mm_per_prompt: Annotated[
        str | None, Option(help='[default: {"image": 128, "video": 8}]')
    ] = None,
    allowed_local_media_path: options.AllowedLocalMediaPath = None,
    allowed_media_domains: options.AllowedMediaDomains = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Web pages that may call the server (CORS).")
    ] = None,
    chat_template: options.ChatTemplate = None,
    reasoning_parser: options.ReasoningParser = None,
    tool_call_parser: options.ToolCallParser = None,
    enable_lora: Annotated[bool, Option("--enable-lora", help="Serve LoRA adapters.")] = False,
    lora_modules: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH...", help="Adapters: PEFT folders, or names on the hub."),
    ] = None,
    max_loras: Annotated[int | None, Option(help="Adapters in one batch. [default: 1]")] = None,
    max_lora_rank: options.MaxLoraRank = None,
    allow_runtime_lora_updating: Annotated[
        bool,
        Option(
            "--allow-runtime-lora-updating",
            envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
            show_envvar=True,
            help="Let clients load and unload adapters.",
        ),
    ] = False,
    api_key: options.ApiKey = None,
    handover_key: Annotated[
        str | None,
        Option(
            envvar="EPD_HANDOVER_KEY",
            show_envvar=True,
            help="Let an outside router drive single stages, whose servers share this key.",
        ),
    ] = None,
) -> None:
    """Serve a model behind an OpenAI-compatible endpoint.

    Every key of docs/configuration.md is a flag too. The flags of `vllm serve` are taken as
    docs/from-vllm.md lists them.

    \b
    Example: epd serve --topology 2E1P1D --port 8001
    """
    flags = dict(locals())
    # Ray reads this when it is imported. It would merge different workers' lines that look alike.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    # Otherwise numpy's idle threads spin for a tenth of a second in every process that imports it.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
    with importing():
        from epd.cli.serving import run_server
        from epd.cli.settings import serve_config

    run_server(serve_config(**flags))
