import subprocess
import sys
import venv

import pytest

from tests.support.pictures import ask, photo
from tests.support.process import ROOT, run_epd, serve

pytestmark = pytest.mark.slow


def test_the_wheel_serves_and_runs_outside_the_checkout(tmp_path):
    """The new environment borrows the packages that a user would get: `scripts/install plain`."""
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(home := tmp_path / "env")
    [wheel], [site] = tmp_path.glob("*.whl"), home.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", wheel], check=True, capture_output=True)
    (site / "borrowed.pth").write_text(str(*ROOT.glob(".venv/plain/lib/*/site-packages")))
    (tmp_path / "cat.png").write_bytes(photo("chelsea.png"))
    installed = {"command": [home / "bin/epd"], "cwd": tmp_path}

    question = "--image", "cat.png", "--low-detail", "--prompt", "What animal is this?"
    result = run_epd("run", *question, "--max-tokens", 24, **installed)
    assert "cat" in result.stdout.lower(), result.stderr
    assert "native kernels" in result.stderr
    with serve("--topology", "1EPD", **installed) as server:
        assert server.chat(ask("Hello"), 4).usage.completion_tokens == 4
