"""The parts of the check, in order."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import torch
import transformers

from epd.kernels.select import fastest_dtype
from gpu_check import ROOT, STOOD_IN, limits, stages
from gpu_check.peer import Transformers
from gpu_check.report import Report
from gpu_check.workload import TINY, Scale, Workload

_SECONDS = 450  # scripts/gpu-check ends everything a little later
_SERVER_SECONDS = 60  # with less left, a server is not started
_KERNEL_TESTS = ["tests/kernels/cuda", "--ignore", "tests/kernels/cuda/test_compiled.py"]
_DTYPES = {"bfloat16": "bfloat16", "float32": "float32", "float16": "not (bfloat16 or float32)"}
_GATEWAY_NEEDS = ("ray", "nixl", "av", "PIL", "pydantic", "blake3", "psutil", "llguidance")


@dataclass
class Findings:
    """What later parts compare with."""

    alone: list = field(default_factory=list)  # the unsplit answers
    batched: list = field(default_factory=list)
    embeddings: torch.Tensor | None = None
    speed: float = float("nan")


def run(options):
    """Returns what failed."""
    transformers.logging.disable_progress_bar()
    report, found = Report(judges_speed=not options.rehearse), Findings()
    work = _workload(options, report)

    tests = {} if options.rehearse else {name: _start_kernel_tests(name) for name in _DTYPES}
    with report.part("writing the model"):
        work.write_model()
        report.note("the model", "written")
    with report.part("kernels"):
        for name, process in tests.items():
            output = process.communicate()[0].strip()
            passed = process.returncode == 0 and "skipped" not in output
            summary = output.splitlines()[-1] if passed else output
            report.check(f"kernels in {name}", passed, summary)
    for part in (unsplit, split, beside_transformers, *([] if options.bare else [actors, vllm])):
        with report.part(part.__name__):
            part(work, report, found)
    return report.failures


def _workload(options, report):
    folder = options.scratch / "model"
    if options.rehearse:
        work = Workload(TINY, folder, torch.device("cpu"), torch.float32)
    else:
        device = torch.device("cuda", 0)
        dtype = getattr(torch, fastest_dtype(device))
        work = Workload(replace(Scale(), layers=options.layers), folder, device, dtype)
        report.note(
            "GPU", f"{torch.cuda.get_device_name(device)}, {dtype}, {options.layers} layers"
        )
    report.note("versions", f"torch {torch.__version__}, transformers {transformers.__version__}")
    report.note("stand-ins for", ", ".join(STOOD_IN) or "nothing")
    return work


def _start_kernel_tests(dtype):
    """These tests mostly wait for the compiler, so they run while the model is being written."""
    options = ["-q", "--tb=short", "--noconftest", "-p", "gpu_check", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "-k", _DTYPES[dtype], *_KERNEL_TESTS]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def unsplit(work, report, found):
    # The product comes first. Otherwise cuBLAS would take its permanent workspace from the 4 GiB
    # that the copy has freed, and torch could never give those back.
    throughput, bandwidth = limits.matrix_throughput(work), limits.bandwidth(work)
    torch.cuda.empty_cache()
    report.note("limits", f"{bandwidth / 1e9:,.0f} GB/s, {throughput / 1e12:,.1f} TFLOP/s")
    found.embeddings = stages.embeddings(work, work.questions()[0])
    with stages.relay(work, {"EPD": 1.0}) as relay:
        found.alone = stages.one_by_one(relay, work.questions())
        found.batched = stages.answered(relay, work.questions(salt="together"))
        seconds = stages.decode_seconds(work, relay)
        report.note("decode, one stream", f"{1 / seconds:,.1f} tokens/s")
        for name, share, least in [
            ("decode, share of bandwidth", limits.decode_bytes(work) / seconds / bandwidth, 0.7),
            ("prefill, share of throughput", stages.prefill_speed(work, relay) / throughput, 0.6),
            ("encode, share of throughput", stages.encode_speed(work, relay) / throughput, 0.6),
        ]:
            report.target(name, share, least, ".1%")
        found.speed = stages.streams_speed(work, relay)
        report.note(f"{work.scale.streams} streams, unsplit", f"{found.speed:,.0f} tokens/s")
        if work.device.type == "cuda":
            report.check("Triton is used", relay.capacities["EPD"].kernels == "Triton")
            report.check("a step waits only for its tokens", stages.never_waits(work, relay))
            survives = stages.outlives_lack_of_memory(work, relay)
            report.check("lack of memory fails one request", survives)


def split(work, report, found):
    with stages.relay(work, stages.SHARES) as relay:
        pools = (f"{role} {c.kv_tokens:,}" for role, c in relay.capacities.items() if c.kv_tokens)
        report.note("tokens of KV", ", ".join(pools))
        tokens = [ask.token_ids for ask in stages.one_by_one(relay, work.questions())]
        report.check("three stages give the unsplit tokens", tokens == _tokens(found))
        pulls = relay.stages["D"].transfers.pulls
        report.note("KV moved by", ", ".join(pulls.bytes) + ", staged" * bool(pulls.staging))


def beside_transformers(work, report, found):
    """The bounds leave room for 16-bit rounding. A wrong token's logprob is off by about 4."""
    peer, exact = Transformers(work), work.dtype == torch.float32
    error = peer.embedding_error(found.alone[0], found.embeddings)
    report.check("embeddings", error < (1e-4 if exact else 0.1), f"differ by {error:.2%}")
    error = max(map(peer.logprob_error, found.alone + found.batched))
    report.check("logprobs", error < (1e-4 if exact else 0.15), f"differ by {error:.4f}")
    streams = work.scale.streams
    report.note(
        f"{streams} streams, transformers", f"{(speed := peer.speed(streams)):,.0f} tokens/s"
    )
    report.target(f"{streams} streams, times transformers", found.speed / speed, 3, ".2f")


def actors(work, report, found):
    if result := _in_a_process("actors", _GATEWAY_NEEDS, work, report):
        report.check("Ray's actors give the unsplit tokens", result["tokens"] == _tokens(found))
        report.note(f"{work.scale.streams} streams, actors", f"{result['speed']:,.0f} tokens/s")


def vllm(work, report, found):
    if result := _in_a_process("vllm", ["vllm"], work, report):
        report.note("one stream, vLLM", f"{result['single']:,.1f} tokens/s")
        report.note(f"{work.scale.streams} streams, vLLM", f"{result['speed']:,.0f} tokens/s")


def _tokens(found):
    return [ask.token_ids for ask in found.alone]


def _in_a_process(name, needs, work, report):
    if missing := [package for package in needs if not find_spec(package)]:
        return report.note(name, f"not run, for lack of {', '.join(missing)}")
    if (left := _SECONDS - report.elapsed) < _SERVER_SECONDS:
        return report.check(name, False, "not run, for lack of time")
    source, target = (work.folder.with_name(f"{name}.{kind}") for kind in ("pickle", "json"))
    source.write_bytes(pickle.dumps(work))
    command = [sys.executable, "-m", "gpu_check.servers", name, source, target]
    subprocess.run(command, cwd=ROOT, check=True, timeout=left)
    return json.loads(target.read_text())
