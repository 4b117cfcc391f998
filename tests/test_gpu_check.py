import os
import signal
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from epd.engine.runner import Runner
from tests.support.process import ROOT

pytestmark = pytest.mark.slow


def modules_beyond(*names):
    """The installed modules that neither these distributions nor their dependencies provide."""
    brought, pending = {"epd"}, list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in brought:
            brought.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            pending += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions()
    return [
        module
        for module in owners.keys() - {"__pycache__"}
        if not brought & set(map(canonicalize_name, owners[module]))
    ]


def gpu_check(*arguments, **env):
    return subprocess.run(
        [ROOT / "scripts/gpu-check", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | env,
    )


def test_without_a_gpu_it_says_so_and_fails():
    result = gpu_check()
    assert (result.returncode, result.stdout) == (1, "")
    assert "There is no GPU here" in result.stderr


def test_ctrl_c_stops_it(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho started\nexec sleep 20\n")
    python.chmod(0o755)
    with subprocess.Popen(
        ROOT / "scripts/gpu-check",
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHON": str(python)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        script.communicate(timeout=5)
    assert script.returncode


def test_it_rehearses_with_only_the_bare_packages(tmp_path):
    # Whether pydantic comes with them depends on their versions.
    absent = [*modules_beyond("torch", "triton", "transformers", "pytest"), "pydantic"]
    assert {"PIL", "ray"} <= set(absent)
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    result = gpu_check("--rehearse", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    for line in [
        "stand-ins for: blake3, psutil, pydantic",
        "ok    three stages give the unsplit tokens",
        "ok    logprobs",
        "actors: not run, for lack of ray",
    ]:
        assert line in result.stdout


def test_its_questions_meet_the_same_steps_split_and_unsplit(tmp_path, monkeypatch):
    """Otherwise 16 bits round differently on a GPU, and the tokens part at the first near tie."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr("epd.transfer.exports.SMALL_BYTES", 0)  # pulled, as at full size
    from gpu_check import stages, workload

    work = workload.Workload(workload.TINY, tmp_path, torch.device("cpu"), torch.float32)
    work.write_model()

    def steps(shares):
        with (
            stages.relay(work, shares) as relay,
            mock.patch.object(Runner, "lead", autospec=True, side_effect=Runner.lead) as lead,
        ):
            stages.one_by_one(relay, work.questions())
        return [
            [(s.start, s.length) for s in call.args[1].slices["kv"]] for call in lead.mock_calls
        ]

    assert steps(stages.SHARES) == steps({"EPD": 1.0}) != []


@pytest.mark.exhaustive
def test_it_rehearses_with_rays_actors():
    result = gpu_check("--rehearse")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok    Ray's actors give the unsplit tokens" in result.stdout
    assert "P0 to D0, DRAM to DRAM" in result.stdout + result.stderr
