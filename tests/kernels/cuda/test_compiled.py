import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.process import ROOT

pytest.importorskip("triton")

SHARED_KIB = {"80": 99, "90": 227}  # an A100 has 163, but an A10 or an L4 runs the same code
BINARIES = {
    "rms_norm": 1,
    "gate": 1,
    "rotate": 2,  # a head size each
    "attend_runs": 2,
    "rotate_and_store": 2,  # with and without the norm
    "attend_splits": 1,
    "join_splits": 1,
    "attend_chunks": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.exhaustive) for d in ("float16", "float32"))],
)
def test_every_kernel_compiles_once_for_all_steps_and_fits_in_shared_memory(dtype, tmp_path):
    processes = {
        arch: subprocess.Popen(
            [sys.executable, "-m", "tests.support.ahead_of_time", f"{arch}:{dtype}"],
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / arch)},
        )
        for arch in SHARED_KIB
    }
    outputs = {arch: process.communicate()[0] for arch, process in processes.items()}
    for arch, output in outputs.items():
        binaries = list(map(json.loads, output.splitlines()))
        assert Counter(binary["kernel"] for binary in binaries) == BINARIES
        for binary in binaries:
            assert binary["bytes"] and binary["shared"] <= SHARED_KIB[arch] << 10, binary
            multiplies = binary["kernel"].startswith("attend") and dtype != "float32"
            assert binary["tensor_cores"] == multiplies, binary
