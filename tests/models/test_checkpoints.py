import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from epd.config import Config
from epd.errors import ModelError
from epd.models.hub import open_model
from epd.worker.assembly import assemble
from epd.worker.rank_context import RankContext


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def keep_weights(folder, keep):
    weights = load_file(folder / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if keep(name)}
    save_file(kept, folder / "model.safetensors")


def load(folder, role):
    context = RankContext(role, role, torch.device("cpu"), torch.float32)
    return assemble(open_model(str(folder)), Config(), context)


@pytest.mark.parametrize(
    "filename",
    [
        "config.json",
        "model.safetensors",
        "preprocessor_config.json",
        "chat_template.jinja",
        "tokenizer.json",
    ],
)
def test_a_missing_file_is_named(folder, filename):
    (folder / filename).unlink()
    with pytest.raises(ModelError, match=filename):
        open_model(str(folder))


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_cut_short_is_named(folder, filename):
    data = (folder / filename).read_bytes()
    (folder / filename).write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelError, match=filename):
        open_model(str(folder))


def test_the_shared_tokenizer_is_parsed_once_and_stays_out_of_a_pickle(folder):
    checkpoint = open_model(str(folder)).checkpoint
    checkpoint.tokenizer().add_tokens(["<new>"])
    (folder / "tokenizer.json").unlink()
    assert checkpoint.shared_tokenizer.token_to_id("<new>") is None
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        _ = pickle.loads(pickle.dumps(checkpoint)).shared_tokenizer


def test_an_unknown_architecture_is_named_with_the_known_ones(folder):
    edit_config(folder, lambda config: config.update(architectures=["BertModel"]))
    with pytest.raises(ModelError, match=r"BertModel.*SmolVLMForConditionalGeneration"):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("hidden_act", "relu", "hidden_act"),
        ("mlp_bias", True, "mlp_bias"),
        ("rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}, "yarn"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(folder, key, value, named):
    edit_config(folder, lambda config: config["text_config"].update({key: value}))
    with pytest.raises(ModelError, match=named):
        open_model(str(folder))


@pytest.mark.parametrize("name", ["/no/such/folder", "./typo", "a/b/c"])
def test_a_path_that_does_not_exist_is_not_looked_for_on_the_hub(name):
    with pytest.raises(ModelError, match="neither a folder nor a name"):
        open_model(name)


@pytest.mark.parametrize(("role", "other"), [("E", "P"), ("P", "E"), ("D", "E")])
def test_a_worker_needs_only_its_own_weights(folder, role, other):
    keep_weights(folder, lambda name: ("vision" in name or "connector" in name) == (role == "E"))
    load(folder, role)
    with pytest.raises(ModelError, match="has no weight"):
        load(folder, other)


def test_a_weight_of_another_shape_than_the_config_implies_is_named(folder):
    edit_config(folder, lambda config: config["text_config"].update(intermediate_size=32))
    with pytest.raises(ModelError, match=r"gate_proj.weight has shape \(96, 64\)"):
        load(folder, "D")


def test_identity_follows_the_weights_and_not_the_path(tiny, folder):
    original = open_model(str(tiny)).checkpoint.identity
    assert open_model(str(folder)).checkpoint.identity == original
    weights = load_file(tiny / "model.safetensors")
    save_file({name: w + 1 for name, w in weights.items()}, folder / "model.safetensors")
    assert open_model(str(folder)).checkpoint.identity != original
