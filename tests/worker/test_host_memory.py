"""Too little memory on a CPU is one line that says what to do."""

import psutil
import pytest

from epd.errors import ConfigError
from epd.worker.budget import usable_memory
from tests.support.local import serve_locally


def test_a_kv_pool_above_the_hosts_memory_is_refused(tiny):
    size = psutil.virtual_memory().total
    with (
        pytest.raises(ConfigError, match=r"its host has .* Lower kv_cache_bytes"),
        serve_locally(tiny, "1EPD", kv_cache_bytes=size),
    ):
        pass


def test_an_allocation_that_fails_names_the_settings(tiny):
    with (
        pytest.raises(ConfigError, match=r"too little memory .* encoder_cache_bytes"),
        serve_locally(tiny, "1EPD", encoder_cache_bytes=1 << 60),
    ):
        pass


@pytest.mark.parametrize(("text", "limit"), [("1048576\n", 1 << 20), ("max\n", None)])
def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path, text, limit):
    (file := tmp_path / "memory.max").write_text(text)
    assert usable_memory(file) == (limit or psutil.virtual_memory().total)
