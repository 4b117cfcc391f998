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
