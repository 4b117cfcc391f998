import tomllib

import pytest
import yaml
from pydantic import ValidationError
from ray._private import state

from epd.cluster.placement import DemandTable, amounts_of, in_units, pack, shortfall
from epd.cluster.reservations import Reservations
from epd.config import Config
from epd.config_file import load_config
from epd.errors import ConfigError
from epd.worker.budget import Memory, room_for_kv
from tests.support.process import ROOT

GIB = 1 << 30


def bundles(gpus, **settings):
    config = Config(**settings)
    return pack(DemandTable(config, gpus).of_all(config.replicas))


def shares(packed):
    return [[(demand.role, demand.num_gpus) for demand in bundle.members] for bundle in packed]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (0, [[("E", 0)], [("P", 0)], [("D", 0)]]),
        (1, [[("E", 0.3333), ("P", 0.3333), ("D", 0.3333)]]),
        (2, [[("E", 0.5), ("P", 0.5)], [("D", 0.5)]]),
        (8, [[("E", 1)], [("P", 1)], [("D", 1)]]),
    ],
)
def test_by_default_workers_spread_over_the_gpus(gpus, expected):
    assert shares(bundles(gpus)) == expected


def test_a_role_can_stay_on_the_cpu():
    packed = bundles(1, topology="1E1PD", roles={"E": {"num_gpus": 0}})
    assert shares(packed) == [[("E", 0)], [("PD", 1)]]


def test_a_replicas_ranks_are_one_bundle_and_the_others_share_what_is_left():
    decode = {"tensor_parallel_size": 2, "num_cpus": 3, "resources": {"fast": 1}}
    packed = bundles(3, roles={"D": decode})
    assert amounts_of(packed[0].size) == {"GPU": 2, "CPU": 6, "fast": 2}
    assert shares(packed[1:]) == [[("E", 0.5), ("P", 0.5)]]


def test_a_role_that_scaling_brings_in_gets_its_stages_share():
    split = DemandTable(load_config(ROOT / "configs/one-gpu.yaml"), 1)
    assert [split.of(role).num_gpus for role in ("EP", "EPD")] == [0.5, 1]
    assert DemandTable(Config(topology="1EPD"), 1).of("D").num_gpus == 0.3333


def test_a_role_that_scaling_brings_in_follows_its_stages_unless_it_is_named():
    roles = {
        "E": {"num_cpus": 1, "memory_bytes": GIB},
        "PD": {"num_cpus": 4, "memory_bytes": 2 * GIB, "resources": {"fast": 1}},
        "P": {"num_cpus": 7},
    }
    roles["PD"]["tensor_parallel_size"] = 3
    demands = DemandTable(Config(topology="1E1PD", roles=roles), 0)
    assert [
        (demands.of(role).ranks, amounts_of(demands.of(role).each)) for role in ("EPD", "D")
    ] == [
        (3, {"CPU": 5, "memory": 3 * GIB, "fast": 1}),
        (3, {"CPU": 2, "memory": 2 * GIB, "fast": 1}),
    ]
    assert (demands.of("P").ranks, amounts_of(demands.of("P").each)["CPU"]) == (1, 7)


@pytest.mark.parametrize(
    ("gpus", "encoder", "expected"),
    [
        (1, 0.2, [[("P", 0.4), ("D", 0.4), ("E", 0.2)]]),
        (2, 0.2, [[("P", 0.8), ("E", 0.2)], [("D", 0.8)]]),
        (1, 1e-5, [[("P", 0.4999), ("D", 0.4999), ("E", 0.0001)]]),
    ],
)
def test_the_others_share_what_a_fraction_leaves(gpus, encoder, expected):
    assert shares(bundles(gpus, roles={"E": {"num_gpus": encoder}})) == expected


def test_more_workers_than_memory_holds_are_refused():
    nodes = [in_units({"CPU": 2, "memory": 16 * GIB})]
    assert "GiB of memory" in shortfall(bundles(0, topology="1E1P150D"), nodes)


def test_a_shared_gpu_that_has_no_cpu_left_says_so(monkeypatch):
    monkeypatch.setattr(state, "available_resources_per_node", lambda: {"head": {"CPU": 9}})
    monkeypatch.setattr(state.state, "get_max_resources_from_cluster_config", lambda: None)
    config = Config(roles={role: {"num_gpus": 0.25, "num_cpus": 1} for role in "EPD"})
    demands, reservations = DemandTable(config, 1), Reservations()
    reservations._groups = dict.fromkeys(pack(demands.of_all(config.replicas)))
    assert "room for E, but keeps only the CPU" in reservations.lack([demands.of("E")])


def test_fractions_with_tensor_parallelism_are_refused():
    with pytest.raises(ValidationError, match="needs whole ones"):
        Config(tensor_parallel_size=2, roles={"P": {"num_gpus": 0.5}})


@pytest.mark.parametrize(
    ("roles", "missing"),
    [
        ({role: {"num_gpus": 0.6} for role in "EPD"}, "need 3 GPU, and the cluster has 2 GPU"),
        ({"E": {"resources": {"tpu": 1}}}, "need 1 tpu, and the cluster has 0 tpu"),
        ({"E": {"num_gpus": 0, "num_cpus": 6}}, "E needs 6 CPU, 0.375 GiB of memory on one node"),
        ({"E": {"num_gpus": 0}, "P": {"num_gpus": 0}, "D": {"tensor_parallel_size": 2}}, "2 GPU"),
    ],
)
def test_what_is_missing_is_named(roles, missing):
    nodes = [in_units({"GPU": 1, "CPU": 4, "memory": 8 * GIB})] * 2
    assert missing in shortfall(bundles(2, roles=roles), nodes)
    assert shortfall(bundles(2), nodes) is None


def test_a_pool_on_a_gpu_is_sized_from_the_total_and_the_share():
    memory = Memory(total=80 * GIB, used=15 * GIB, gpu_share=0.5, workspace=3 * GIB // 2)
    assert room_for_kv(Config(), "D", memory) == (80 * 0.5 * 0.9 - 15 - 1.5) * GIB
    assert room_for_kv(Config(roles={"D": {"memory_bytes": "20GiB"}}), "D", memory) == 3.5 * GIB


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.2),
        ({"kv_cache_bytes": "30GiB"}, 0.5),
        ({"roles": {"D": {"memory_bytes": "8GiB"}}}, None),
    ],
)
def test_a_rank_above_its_budget_is_refused(settings, share):
    with pytest.raises(ConfigError, match=r"D needs more than .* Raise"):
        room_for_kv(Config(**settings), "D", Memory(80 * GIB, 15 * GIB, share))


def test_the_eight_gpu_config_fills_one_node():
    config = load_config(ROOT / "configs/eight-gpus.yaml")
    packed = pack(DemandTable(config, 8).of_all(config.replicas))
    assert [amounts_of(bundle.size)["GPU"] for bundle in packed] == [1, 1, 2, 2, 2]
    assert shortfall(packed, [in_units({"GPU": 8, "CPU": 64})]) is None


def test_the_runtime_environment_lists_the_projects_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = yaml.safe_load((ROOT / "configs/runtime-env.yaml").read_text())["pip"]
    assert listed == [name for name in project["dependencies"] if not name.startswith("ray")]


@pytest.mark.parametrize(
    ("most", "waits"), [(None, False), ({"CPU": 9}, False), ({"CPU": 9, "GPU": 3}, True)]
)
def test_a_lack_is_none_if_the_autoscaler_can_make_it_up(monkeypatch, most, waits):
    monkeypatch.setattr(state, "available_resources_per_node", lambda: {"head": {"CPU": 2}})
    monkeypatch.setattr(state.state, "get_max_resources_from_cluster_config", lambda: most)
    config = Config(roles={role: {"num_gpus": 1} for role in "EPD"})
    assert (Reservations().lack(DemandTable(config, 0).of_all(config.replicas)) is None) == waits
