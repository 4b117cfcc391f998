"""While a worker copies a tensor, its steps, commands and status calls go on."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from epd.protocol.messages import Release
from epd.stages.encoder_cache import EncoderCache
from epd.transfer import shm
from epd.transfer.peer import PeerRegion
from epd.transfer.region import HostRegion
from tests.support.endpoint import tokens_of, wait_until
from tests.support.local import Gate, serve_locally
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny):
    """Every copy counts as a bulk copy here."""
    roles = {"P": {"tensor_parallel_size": 2}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("epd.transfer.copier.QUICK_BYTES", 0)
        with serve_locally(tiny, transport="shm", roles=roles) as server:
            yield server


@contextmanager
def holding(owner, name):
    """Hold the next call of a method, and let the later calls pass."""
    gate, method, calls = Gate(), getattr(owner, name), []

    def gated(*arguments):
        calls.append(None)
        if len(calls) == 1:
            gate()
        return method(*arguments)

    with pytest.MonkeyPatch.context() as patch, gate.shut():
        patch.setattr(owner, name, gated)
        yield gate


COPIES = {
    "a segment for pixels": (shm, "_reserve", True),
    "pixels in": (HostRegion, "copy_in", True),
    "embeddings out": (HostRegion, "copy_out", True),
    "a segment for KV": (shm, "_reserve", False),
    "KV out": (HostRegion, "copy_out", False),
    "KV in": (HostRegion, "copy_in", False),
}


@pytest.mark.parametrize("copy", COPIES)
def test_other_requests_are_answered_during_a_copy(server, tiny_oracle, copy):
    owner, name, has_picture = COPIES[copy]
    seed = list(COPIES).index(copy)
    held, other = ask(*[noise(seed)] * has_picture, copy), ask(noise(10 + seed), "?")
    with ThreadPoolExecutor(2) as pool:
        with holding(owner, name) as gate:
            first = pool.submit(server.answer, held)
            assert gate.reached.wait(30)
            assert pool.submit(server.answer, other).result(10) == tiny_oracle.greedy(other)
            assert server.holdings()
            assert not first.done()
        assert first.result() == tiny_oracle.greedy(held)


def test_prefill_steps_while_another_ranks_kv_is_copied(server, tiny_oracle):
    with ThreadPoolExecutor(2) as pool:
        with holding(PeerRegion, "copy_out") as gate:
            first = pool.submit(server.answer, ask("First"))
            assert gate.reached.wait(30)
            second = pool.submit(lambda: tokens_of(server.chat(ask("Second"), stream=True)))
            assert second.result(10) == tiny_oracle.greedy(ask("Second")).token_ids
        assert first.result() == tiny_oracle.greedy(ask("First"))


def test_an_encoder_answers_status_calls_while_it_writes_its_cache(server):
    with ThreadPoolExecutor(2) as pool:
        with holding(EncoderCache, "write") as gate:
            completion = pool.submit(server.chat, ask(noise(20), "?"), 2)
            assert gate.reached.wait(30)
            assert pool.submit(server.local["E0"].worker.load).result(10).running == 1
        assert completion.result().choices


@pytest.mark.parametrize(
    ("name", "worker_id", "has_picture", "held"),
    [
        ("copy_out", "E0", True, "encoder_cache_bytes_held"),
        ("copy_out", "P0", False, "kv_blocks_held"),
        ("copy_in", "D0", False, "kv_blocks_held"),
    ],
)
def test_an_abort_keeps_the_memory_until_the_copy_ends(server, name, worker_id, has_picture, held):
    worker, messages = server.local[worker_id], ask(*[noise(30)] * has_picture, worker_id)
    server.assert_nothing_held()
    with holding(HostRegion, name) as gate:
        earlier, body = len(worker.commands), {"messages": messages, "max_tokens": 2}
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/chat/completions", json=body, timeout=0.5)
        assert gate.reached.is_set()
        wait_until(lambda: any(isinstance(c, Release) for c in worker.commands[earlier:]))
        wait_until(lambda: not worker.worker.load().running)
        assert getattr(worker.worker.load(), held)
    server.assert_nothing_held()
