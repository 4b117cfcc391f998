import os
import subprocess
import sys

import pytest

from tests.support.process import ROOT

pytestmark = pytest.mark.slow

# What torch, Triton, transformers and pytest do not bring.
ABSENT = ["ray", "nixl", "av", "fastapi", "pydantic", "blake3", "psutil", "llguidance"]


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


def test_it_rehearses_with_only_the_bare_packages(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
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


@pytest.mark.exhaustive
def test_it_rehearses_with_rays_actors():
    result = gpu_check("--rehearse")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok    Ray's actors give the unsplit tokens" in result.stdout
    assert "P0 to D0, DRAM to DRAM" in result.stdout + result.stderr
