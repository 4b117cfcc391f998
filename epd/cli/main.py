"""The entry point."""

import logging
import sys

import typer

from epd.cli.batch import batch
from epd.cli.bench import bench
from epd.cli.plan import plan
from epd.cli.run import run
from epd.cli.scale import scale
from epd.cli.serve import serve
from epd.cli.status import status
from epd.errors import EpdError

app = typer.Typer(
    help="Serve a vision-language model through encode, prefill and decode workers.\n\n"
    "\b\nExample: epd serve --topology 1E1P1D",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, run, batch, status, scale, bench, plan):
    app.command()(command)


def spread_lora_modules(words: list[str]) -> list[str]:
    """Repeat the flag in vLLM's `--lora-modules a=x b=y`, since an option here takes one value."""
    flag = "--lora-modules"
    spread: list[str] = []
    for word in words:
        is_adapter = word.startswith("{") or ("=" in word and not word.startswith("-"))
        follows_one = spread[-2:-1] == [flag] or "".join(spread[-1:]).startswith(f"{flag}=")
        if is_adapter and follows_one:
            spread.append(flag)
        spread.append(word)
    return spread


def main() -> None:
    logger = logging.getLogger("epd")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(spread_lora_modules(sys.argv[1:]), prog_name="epd")
    except EpdError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
