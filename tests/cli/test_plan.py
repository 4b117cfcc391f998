import asyncio
import json
import shutil
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from epd.bench.plan.measure import measure
from epd.bench.plan.profile import Budget, Profile
from epd.bench.plan.trial import Trial, trial_server
from epd.bench.workloads import Workload
from epd.cli.main import app
from epd.config_file import load_config
from epd.errors import EpdError
from tests.support.local import serve_locally
from tests.support.process import run_epd

SAVED = Path(__file__).parents[1] / "bench/profile_version_1.json"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """With a profile of version 1, measured for the default model and the mix on two cores."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAVED, "costs.json")

    def plan(flags):
        arguments = ["plan", "--profile", "costs.json", *flags.split()]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return plan


def test_a_saved_profile_gives_a_config_that_serve_reads(plan):
    assert "Splitting does not pay" in plan("--workload text")
    assert load_config(Path("epd-plan.yaml")).replicas.keys() == {"EPD"}
    assert "Splitting pays" in plan("--max-gap 0.2 --output split.yaml")
    assert "D" in load_config(Path("split.yaml")).replicas
    assert "extrapolation" in plan("--cores 16 --max-tokens 500")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-first-token 0.001", "No topology gives a first token within 0.001 s"),
        ("--cores 2 --gpus 1", "not both"),
        ("--cores 0", "--cores: Input should be greater"),
        ("--gpus 1", "measured with cores"),
        ("other/model", "measured with another model"),
        ("--workload video", "measured with the workload mix"),
        ("--picture-size 640x480", "another --picture-size"),
        ("--output costs.json", "would overwrite"),
        ("--profile cut.json", "cut.json: its costs lack"),
    ],
)
def test_bad_input_is_named_and_writes_no_config(plan, flags, cause):
    content = json.loads(SAVED.read_text())
    del content["costs"][1]["requests"]["photo"]
    Path("cut.json").write_text(json.dumps(content))
    with pytest.raises(EpdError, match=cause):
        plan(flags)
    assert not Path("epd-plan.yaml").exists()


@pytest.mark.slow
def test_cores_are_measured_whole_and_shared(tiny):
    workload = Workload(name="repeated", prompt_words=8)
    with serve_locally(tiny, "1EPD", api_key="key") as server:
        trial = Trial(server.url, "key", psutil.Process())
        with pytest.raises(EpdError, match="found no GPU"):
            asyncio.run(measure(trial, {}, Budget(gpus=1), workload))
        profile = asyncio.run(measure(trial, {"max_num_seqs": 4}, Budget(cores=2), workload))
        assert all(worker.batches for worker in server.local.values())
        assert len(server.local) == 2
    assert [(costs.share, [*costs.steps]) for costs in profile.costs] == [(2, [1, 4]), (1, [1, 4])]
    text, repeated = profile.costs[0].requests.values()
    assert text.encode == 0 < repeated.encode


@pytest.mark.slow
def test_a_plan_measures_its_own_server_and_keeps_the_settings_but_the_key(tiny, tmp_path):
    base, saved, output = (tmp_path / name for name in ("base.yaml", "costs.json", "plan.yaml"))
    base.write_text("dtype: float32\napi_key: hush-hush\nmax_num_seqs: 4\nkv_cache_bytes: 8MiB")
    flags = "--config", base, "--profile", saved, "--output", output, "--cores", 1
    result = run_epd("plan", tiny, "--workload", "photo", *flags)
    assert result.returncode == 0, result.stderr
    assert Profile.read(saved).costs[0].requests["photo"].encode > 0
    config = load_config(output)
    assert (config.model, config.dtype, config.kv_cache_bytes) == (str(tiny), "float32", 8 << 20)
    assert "hush-hush" not in saved.read_text() + output.read_text()


@pytest.mark.slow
def test_what_stops_the_server_is_the_plans_one_error(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    with (
        pytest.raises(EpdError, match=r"^[^\n]*architecture BertModel[^\n]*$"),
        trial_server({"model": str(tmp_path)}, Budget(cores=1)),
    ):
        pass
