import pytest

from tests.support.adapters import write_adapter


@pytest.fixture(scope="session")
def adapters(tiny_oracle, tmp_path_factory):
    """For the tiny SmolVLM: two of the decoder alone, one of the tower alone, and one of both."""
    settings = {
        "plain": {"part": "decoder"},
        "patterns": {
            "target_modules": r".*text_model.*\.(q|v|up|down)_proj",
            "use_rslora": True,
            "rank_pattern": {"q_proj": 7, r"layers\.1\.mlp\.up_proj": 16},
            "alpha_pattern": {"down_proj": 6, "1.self_attn.v_proj": 3},
        },
        "tower": {"part": "tower"},
        "whole": {"r": 5},
    }
    return {
        name: write_adapter(tiny_oracle, tmp_path_factory.mktemp(name), seed=seed, **own)
        for seed, (name, own) in enumerate(settings.items())
    }
