"""What `epd plan` predicts beside what `epd bench` measures. It fails at a difference of 25%.

The last column is the machine's arithmetic rate at each run, as a share of that at the plan.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from epd.bench.client import connect
from epd.bench.load import Load
from epd.bench.plan.profile import Profile
from epd.bench.plan.ranking import rank
from epd.bench.plan.trial import trial_server
from epd.bench.summary import Limits
from epd.bench.sweep import Sweep
from epd.bench.workloads import Workload
from scripts.benchmarks import kernels
from tests.support.process import run_epd

TOLERANCE = 0.25
# `epd bench` sends four for each that is open. Photographs take too long for that.
REQUESTS = {"text": None, "photo": 4, "mix": 16}


async def throughput(trial, workload, concurrency):
    loads, fewest = [Load(concurrency=concurrency)], REQUESTS[workload.name]
    requests = fewest and max(fewest, concurrency)
    sweep = Sweep(workload=workload, loads=loads, requests=requests, seed=time.time_ns() % 10**9)
    async with connect(trial.url, trial.api_key) as client:
        [run] = (await sweep.run(client)).runs
    if run.summary.failed:
        sys.exit(f"Requests failed: {run.summary.errors}")
    return run.summary.requests_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", type=Path, help="to read, or if it is new to keep")
    parser.add_argument("--topologies", nargs="+", help="by default, all that fit")
    parser.add_argument("--workloads", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    arguments, plan_flags = parser.parse_known_args()
    machine = kernels.Limits(torch.float32, int8=False)

    def rates():
        return [machine.arithmetic() for _ in range(3)]

    before = rates()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.profile or Path(folder, "profile.json")
        files = "--profile", path, "--output", Path(folder, "plan.yaml")
        if (planned := run_epd("plan", "--workload", "mix", *files, *plan_flags)).returncode:
            sys.exit(planned.stderr)
        profile = Profile.read(path)
    planned_at = statistics.mean(before + rates())
    workloads = [
        Workload(**profile.workload.model_dump() | {"name": n}) for n in arguments.workloads
    ]
    predictions = {
        workload: {p.topology: p for p in rank(profile, profile.budget, workload, Limits())}
        for workload in workloads
    }
    worst = 0
    print("topology  workload  at once  predicted  measured  error  machine")
    with trial_server(profile.settings, profile.budget) as trial:
        for topology in arguments.topologies or sorted(predictions[workloads[0]]):
            trial.ask("/cluster/scale", {"topology": topology})
            for workload in workloads:
                predicted, before = predictions[workload][topology], rates()
                measured = asyncio.run(throughput(trial, workload, predicted.concurrency))
                worst = max(worst, abs(error := predicted.throughput / measured - 1))
                print(
                    f"{topology:10}{workload.name:10}{predicted.concurrency:7}"
                    f"{predicted.throughput:11.3f}{measured:10.3f}{error:+7.0%}"
                    f"{statistics.mean(before + rates()) / planned_at:9.0%}",
                    flush=True,
                )
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
