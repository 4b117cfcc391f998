import re

import pytest

from epd.config import Config, RoleConfig
from epd.config_file import load_config
from epd.errors import ConfigError
from tests.support.process import ROOT


def test_flags_override_the_file(tmp_path):
    (path := tmp_path / "epd.yaml").write_text("topology: 2e1pd\nport: 1\nkv_cache_bytes: 1GiB")
    config = load_config(path, port=2, host=None)
    assert (config.replicas, config.port) == ({"E": 2, "PD": 1}, 2)
    assert (config.host, config.kv_cache_bytes) == ("127.0.0.1", 2**30)


@pytest.mark.parametrize("topology", ["", "1E1P", "0E1P1D", "1E1P1D1D", "1ED1P", "EPD", "1EPDx"])
def test_a_topology_names_each_stage_once(topology):
    with pytest.raises(ConfigError, match=r"--topology: .* is not a topology"):
        load_config(topology=topology)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\n\ntopologie: 1EPD", "line 3: topologie: unknown key.* is topology"),
        ("roles:\n  d:\n    num-gpu: 1", "line 3: roles.D.num_gpu: unknown key.* is num_gpus"),
        ("max_model_len: 4\nmax-model-len: 8", "line 2: max_model_len is also on line 1"),
        ("dtype: int4", "dtype: .*bfloat16"),
        ("roles: {D: {resources: {GPU: 1}}}", "set num_gpus instead"),
        ("kv_cache_bytes: yes", "must be a number"),
        ("api_key: ${KEY}", "EPD_API_KEY"),
        ("port: 2024-13-45", "not valid YAML"),
        ("- a list", "key: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (path := tmp_path / "epd.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"epd.yaml.*{cause}"):
        load_config(path)


CLEAN = """\
topology: 2E1P1D
max_model_len: 2048
kv_cache_bytes: 4294967296
roles:
  D:
    num_gpus: 0.5
"""


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", " \r\n").encode(),
        CLEAN.replace("_", "-").encode(),
        CLEAN.lower().encode(),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace("4294967296", "4GiB").replace("2048", "2K").encode(),
        CLEAN.replace("4294967296", "4 gib").replace("2048", '"2048"').encode(),
        f"---\n# café\n{CLEAN}api_key:\n".encode("cp1252"),
    ],
    ids=range(9),
)
def test_a_file_as_people_type_it_is_the_clean_one(tmp_path, typed):
    (path := tmp_path / "epd.yaml").write_bytes(typed)
    assert load_config(path) == Config(
        topology="2E1P1D",
        max_model_len=2048,
        kv_cache_bytes=4 << 30,
        roles={"D": {"num_gpus": 0.5}},
    )


def test_flags_take_json_and_lists_as_vllms_do():
    config = load_config(
        limit_mm_per_prompt="image=4, video=0",
        mm_processor_kwargs='{"fps": 2}',
        allowed_media_domains=["a.test,b.test", "c.test"],
    )
    assert (config.limit_mm_per_prompt.video, config.mm_processor_kwargs.fps) == (0, 2)
    assert config.allowed_media_domains == ("a.test", "b.test", "c.test")
    config = load_config(
        allowed_origins=['["*", "http://a.test/"]'], dtype="half", max_model_len="25.6k"
    )
    assert (config.allowed_origins, config.dtype, config.max_model_len) == (
        ("*", "http://a.test"),
        "float16",
        25600,
    )
    with pytest.raises(ConfigError, match=r"--mm-processor-kwargs.max_pixel: unknown.*max_pixels"):
        load_config(mm_processor_kwargs='{"max_pixel": 2}')


def test_the_manual_lists_every_key_and_no_other():
    manual = (ROOT / "docs/configuration.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))
    assert listed == {*Config.model_fields, *RoleConfig.model_fields}


@pytest.mark.parametrize("topology", ["1P", "1D", "1PD", "1E1P"])
def test_a_topology_that_leaves_stages_out_has_settings_for_every_role(topology):
    assert Config(topology=topology).role("EPD") == RoleConfig()
