"""The Python API on Ray."""

import json
import re
import subprocess
import sys

import pytest

import epd
from tests.support.pictures import ask, noise, photo
from tests.support.process import ROOT

pytestmark = pytest.mark.slow

GREEDY = "epd.SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)"
STAGE = f"""
import json, sys, epd
model, topology, ranks, request_type = sys.argv[1:]
settings = dict(dtype="float32", transport="nixl", tensor_parallel_size=ranks)
llm = epd.LLM(model, topology=topology, **settings)
for line in sys.stdin:
    ids, params = json.loads(line)
    params = epd.DisaggregatedParams.from_json(params)
    result = llm.generate(ids, {GREEDY}, disaggregated_params=params, request_type=request_type)
    handed = result.disaggregated_params
    print("=", json.dumps([ids, handed.to_json()] if handed else result.token_ids), flush=True)
"""


def test_the_manuals_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "photo.jpg").write_bytes(photo("chelsea.png"))
    command = [sys.executable, "-c", "\n".join(blocks)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert "cat" in result.stdout.splitlines()[0].lower()
    assert result.stdout.endswith("True\n")


def test_each_stage_in_a_process_of_its_own(models):
    """The two programs never close their objects, and still end in good order."""

    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", STAGE, model.folder, *arguments], **pipes)

    def call(process, value):
        print(json.dumps(value), file=process.stdin, flush=True)
        return json.loads(next(line for line in process.stdout if line.startswith("="))[1:])

    model, messages = models("qwen2_5_vl"), ask(noise(), noise(size=(40, 70)), "?")
    with (
        start("1P", "1", "context_only") as prefill,
        start("1D", "2", "generation_only") as decode,
        epd.MultimodalEncoder(model.folder, dtype="float32", transport="nixl") as encoder,
    ):
        encoded = encoder.generate(messages)
        context = call(prefill, [encoded.prompt_token_ids, encoded.disaggregated_params.to_json()])
        assert call(decode, context) == model.oracle.greedy(messages, 16).token_ids
    assert (prefill.returncode, decode.returncode) == (0, 0)
