"""A worker's pull from a frozen peer holds memory only until the supervisor ends that peer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epd.protocol.messages import Encoded, Generate
from tests.support.endpoint import wait_until
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("owner", "consumer", "ranks", "held"),
    [
        ("E0", "P0", 1, "encoder_cache_bytes_held"),
        ("P0", "D0", 1, "kv_blocks_held"),
        ("P0", "D0", 2, "kv_blocks_held"),
    ],
)
def test_a_stuck_pulls_memory_returns_when_its_owner_departs(
    tiny, tiny_oracle, monkeypatch, owner, consumer, ranks, held
):
    monkeypatch.setenv("UCX_TLS", "tcp")  # so that a read needs its owner to poll
    messages, roles = ask(noise(), "?"), {"D": {"tensor_parallel_size": ranks}}
    with serve_locally(tiny, roles=roles) as server, ThreadPoolExecutor(1) as pool:
        frozen, survivor = server.local[owner], server.local[consumer]

        def freeze_the_owner(command):
            """From now on it neither polls nor closes its connections."""
            embeddings = isinstance(command, Encoded) and command.parts
            if embeddings or (isinstance(command, Generate) and command.params.kv_handle):
                frozen.transfer._open.clear()
            return command

        survivor.tamper = freeze_the_owner
        answer = pool.submit(server.answer, messages)
        wait_until(lambda: survivor.pipeline.transfers.pulls.open)
        time.sleep(0.1)
        assert getattr(survivor.worker.load(), held)

        frozen.die()

        assert answer.result() == tiny_oracle.greedy(messages)
        assert server.local[consumer] is survivor
        server.assert_nothing_held()
