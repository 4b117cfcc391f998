"""Parts fan out over encoders, prefill runs while they are encoded, and short requests pass."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from epd.protocol.messages import Encode, Reserve, SupplyPixels
from epd.router.affinity import assign_parts
from epd.router.replicas import Replica
from tests.support.endpoint import answer_of, wait_until
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise


def received(worker, kind):
    return [command for command in worker.commands if isinstance(command, kind)]


def one_part_a_batch(encoder):
    encoder.pipeline._encode._max_batch_tokens = 1


def hold_after(worker, passes):
    worker.compute.after = passes + 1, worker.compute._open.clear


def tokens_prefilled(worker):
    return sum(chunk.length for batch in worker.batches for chunk in batch.chunks)


@pytest.mark.parametrize(
    ("backlogs", "cached", "expected"),
    [
        ([0, 0], [], [[0, 1, 2], [3, 4]]),
        ([30, 0], [], [[4], [0, 1, 2, 3]]),
        ([99, 0], [1], [[1], [0, 2, 3, 4]]),
        ([0] * 6, [], [[0], [1], [2], [3], [4], []]),
    ],
)
def test_parts_are_dealt_in_runs_so_that_all_encoders_end_together(backlogs, cached, expected):
    encoders = [Replica(SimpleNamespace(), work={None: backlog}) for backlog in backlogs]
    encoders[0].remember(("hash", index) for index in cached)
    shares = assign_parts({("hash", index): 1 for index in range(5)}, encoders)
    assert [[index for _, index in shares.get(e, ())] for e in encoders] == expected


def test_one_pictures_tiles_are_encoded_once_each_on_all_encoders(tiny, tiny_oracle):
    messages = ask(noise(size=(64, 64)), "?")
    with serve_locally(tiny, "3E1PD") as server:
        completion = server.chat(messages)
        shares = [received(server.local[f"E{n}"], Encode)[0].parts for n in range(3)]
        workers = {s["worker"] for s in server.spans(completion) if s["name"] == "encode"}
    assert answer_of(completion) == tiny_oracle.greedy(messages)
    assert workers == {"E0", "E1", "E2"}
    assert sorted(i for share in shares for _, i in share) == list(range(sum(map(len, shares))))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_prefill_runs_text_and_finished_parts_while_a_later_one_is_encoded(tiny, tiny_oracle):
    messages = ask("Some words first", noise(size=(64, 64)), "?")
    with serve_locally(tiny) as server, ThreadPoolExecutor(1) as pool:
        encoder, prefill = server.local["E0"], server.local["P0"]
        one_part_a_batch(encoder)
        hold_after(encoder, 2)
        answer = pool.submit(server.answer, messages)
        try:
            [job] = [command.job for command in wait_until(lambda: prefill.commands[:1])]
            [item] = job.prompt.items
            indices = [i for span in item.spans for i in range(span.start, span.end)]
            third = indices[sum(item.part_tokens[:2])]
            wait_until(lambda: tokens_prefilled(prefill) == third)
        finally:
            encoder.compute._open.set()
        assert answer.result() == tiny_oracle.greedy(messages)


def test_a_short_request_passes_a_long_one_and_holds_nothing_until_its_turn(tiny):
    with serve_locally(tiny) as server, ThreadPoolExecutor(2) as pool:
        encoder = server.local["E0"]
        one_part_a_batch(encoder)
        with encoder.compute.shut() as gate:
            long = pool.submit(server.chat, ask(noise(size=(64, 64)), "?"), 2)
            assert gate.reached.wait(30)
            short = pool.submit(server.chat, ask(noise(), "?", detail="low"), 2)
            wait_until(lambda: len(received(encoder, SupplyPixels)) == 2)
            wait_until(lambda: not encoder.pipeline._encode._queue.asked)
            assert len(wait_until(lambda: received(server.local["D0"], Reserve))) == 1
        assert long.result().choices
        assert short.result().choices
        [passing] = received(encoder, Encode)[1].parts
        order = [entry.key for batch in encoder.batches for entry in batch]
    assert (order.index(passing), len(order) > 4) == (1, True)


def test_the_earlier_stages_time_is_no_wait_in_decodes_queue(server):
    def waited():
        return server.local["D0"].worker.counts().stages["decode"].queue_seconds

    before = waited()
    with ThreadPoolExecutor(1) as pool, server.local["P0"].compute.shut() as gate:
        completion = pool.submit(server.chat, ask("?"), 2)
        assert gate.reached.wait(30)
        time.sleep(1)
        released = time.time()
    assert completion.result().usage.completion_tokens == 2
    assert 0 < waited() - before < time.time() - released + 0.5
