"""`speculative_config` takes what vLLM's users write."""

import logging

import pytest

from epd.config_speculation import SpeculativeConfig


@pytest.mark.parametrize(
    ("given", "method", "is_replaced"),
    [
        ({"method": "ngram"}, "ngram", False),
        ({"model": "[ngram]"}, "ngram", False),
        ({"method": "mtp"}, "auto", False),
        ({"method": "qwen3_5_mtp", "enforce_eager": True}, "auto", False),
        ({"method": "qwen3_next_mtp"}, "auto", False),
        ({"method": "eagle3", "model": "owner/drafter"}, "auto", True),
    ],
)
def test_only_a_method_that_epd_lacks_is_reported(caplog, given, method, is_replaced):
    with caplog.at_level(logging.INFO, "epd"):
        config = SpeculativeConfig.model_validate(given | {"num_speculative_tokens": 2})
    assert (config.method, config.num_speculative_tokens) == (method, 2)
    assert ("makes its own drafts" in caplog.text) == is_replaced


@pytest.mark.parametrize(
    ("given", "lengths"),
    [
        ({"prompt_lookup_min": 5}, (5, 5)),
        ({"prompt_lookup_min": 2}, (2, 4)),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 8}, (5, 8)),
        ({"prompt_lookup_min": None, "prompt_lookup_max": None, "model": None}, (1, 4)),
    ],
)
def test_a_length_that_is_missing_or_null_fits_the_other(given, lengths):
    config = SpeculativeConfig.model_validate({"method": "ngram"} | given)
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == lengths


def test_a_key_that_is_dropped_is_named(caplog):
    SpeculativeConfig.model_validate({"method": "ngram", "num_speculative_token": 0})
    assert "ignores these keys: ['num_speculative_token']" in caplog.text


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": ["ngram"]}, "method"),
        ({"prompt_lookup_min": 17}, "prompt_lookup_min"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "above prompt_lookup_max"),
    ],
)
def test_a_bad_value_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        SpeculativeConfig.model_validate(given)
