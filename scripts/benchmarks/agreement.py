"""`epd bench` beside guidellm, on one server. It fails if a figure differs by more than 10%."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from epd.bench.report import Report
from tests.support.process import EPD, ROOT, serve

TOLERANCE = 0.1
PROMPT_TOKENS = 128
INSTRUCTION_TOKENS = 9  # after the random words of an `epd bench` prompt
OUTPUT_TOKENS = 64
FIGURES = (
    "prompt tokens",
    "output tokens/s",
    "TTFT, median, ms",
    "ITL, mean, ms",
    "whole request, median, ms",
)


def ours(url, seed, arguments, path):
    flags = f"--url {url} --seed {seed} --concurrency {arguments.concurrency}"
    flags += f" --requests {arguments.requests} --max-tokens {OUTPUT_TOKENS}"
    flags += f" --prompt-words {PROMPT_TOKENS - INSTRUCTION_TOKENS}"
    command = [*EPD, "bench", *flags.split(), "--output", path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    summary = Report.read(path).runs[0].summary
    return (
        summary.prompt_tokens / summary.requests,
        summary.output_tokens_per_second,
        1000 * summary.first_token.median,
        1000 * summary.gap.mean,
        1000 * summary.latency.median,
    )


def theirs(url, seed, arguments, path):
    options = {
        "backend": f"openai_http,target={url}",
        "profile": f"concurrent,streams={arguments.concurrency}",
        "constraint": f"max_requests,count={arguments.requests}",
        "data": f"synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "seed": f"static,value={1000 * seed}",
        "output": f"json,path={path}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run(
        [arguments.guidellm, "run", "--disable-console", *flags],
        check=True,
        env=os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"},
    )
    metrics = json.loads(path.read_text())["benchmarks"][0]["metrics"]
    return (
        metrics["prompt_token_count"]["successful"]["mean"],
        metrics["output_tokens_per_second"]["successful"]["mean"],
        metrics["time_to_first_token_ms"]["successful"]["median"],
        metrics["inter_token_latency_ms"]["successful"]["mean"],
        1000 * metrics["request_latency"]["successful"]["median"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guidellm", default=ROOT / ".venv/peers/bin/guidellm")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--requests", type=int, default=16)
    arguments, serve_flags = parser.parse_known_args()
    with serve(*serve_flags) as server, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        rounds = [
            [tool(server.url, seed, arguments, path) for tool in (ours, theirs)]
            for seed in range(1, arguments.rounds + 1)
        ]
    table, worst = Table("figure", "epd bench", "guidellm", "difference"), 0
    for index, name in enumerate(FIGURES):
        we, they = (statistics.median(r[side][index] for r in rounds) for side in (0, 1))
        table.add_row(name, f"{we:.4g}", f"{they:.4g}", f"{we / they - 1:+.1%}")
        worst = max(worst, abs(we / they - 1))
    Console(width=100).print(table, f"Medians of {arguments.rounds} rounds.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
