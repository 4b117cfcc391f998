from concurrent.futures import ThreadPoolExecutor

import pytest

from epd.batch.flow import Window
from epd.batch.lines import Lines
from epd.batch.progress import describe
from epd.errors import Unavailable
from tests.support.batches import line, rows_in, run_batch
from tests.support.endpoint import wait_until
from tests.support.local import serve_locally

NAMES = [f"{number:02}" for number in range(20)]


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in").write_text("\n".join(map(line, NAMES)))
    return Lines(tmp_path / "in")


def answered(rows):
    return sorted(row["custom_id"] for row in rows if not row["error"])


@pytest.mark.parametrize(
    ("window", "most"), [(Window(5), 5), (Window(9, 400), 4), (Window(9, 1), 2)]
)
def test_the_window_fills_and_input_is_read_no_further(server, lines, tmp_path, window, most):
    ahead, output = [], tmp_path / "out"

    def watched():
        for number, entry in enumerate(lines.entries(), 1):
            assert 100 <= entry.nbytes < 400 / 3
            ahead.append(number - output.read_bytes().count(b"\n"))
            yield entry

    with ThreadPoolExecutor(1) as pool:
        with server.local["P0"].compute.shut():
            rows = pool.submit(run_batch, server.url, watched(), output, window)
            wait_until(lambda: server.local["P0"].worker.load().running == most)
        assert answered(rows.result()) == NAMES
    assert max(ahead) == most


@pytest.mark.slow
def test_a_full_queue_and_a_dead_worker_fail_no_entry(tiny, lines, tmp_path):
    with serve_locally(tiny, "1EP1D", max_queued_requests=2) as server:
        decode = server.local["D0"]
        decode.compute.after = 5, decode.die
        assert answered(run_batch(server.url, lines.entries(), tmp_path / "out")) == NAMES
        assert server.local["D0"] is not decode


@pytest.mark.slow
def test_a_server_that_goes_away_stops_the_batch_and_fails_no_entry(tiny, server, lines, tmp_path):
    with serve_locally(tiny, "1EPD", drain_seconds=0) as doomed:

        def leave():
            doomed.uvicorn.should_exit = True
            wait_until(lambda: doomed.router.registry._closed)

        doomed.local["EPD0"].compute.after = 12, leave
        with pytest.raises(Unavailable, match="run the same command"):
            run_batch(doomed.url, lines.entries(), tmp_path / "out", Window(2), patience=0.2)
    assert 0 < len(answered(rows_in(tmp_path / "out"))) == len(rows_in(tmp_path / "out")) < 20
    assert answered(run_batch(server.url, lines.entries(), tmp_path / "out")) == NAMES


def test_an_entry_that_a_healthy_server_cannot_serve_gets_an_error_row(
    server, lines, tmp_path, monkeypatch
):
    async def accept(request_id, query, accept=server.router.accept):
        if query.sampling.seed == 13:
            raise Unavailable("It was interrupted too often.")
        return await accept(request_id, query)

    monkeypatch.setattr(server.router, "accept", accept)
    (tmp_path / "in").write_text(f"{line('unlucky', seed=13)}\n{line('other')}")
    rows = run_batch(server.url, lines.entries(), tmp_path / "out")
    assert {row["custom_id"]: row["response"]["status_code"] for row in rows} == {
        "unlucky": 503,
        "other": 200,
    }


@pytest.mark.parametrize(
    ("facts", "text"),
    [
        (
            (1000, 2, 10_000, 2.5),
            "1,000 of 10,000 done, of which 2 failed, 2.5 a second, 1:00:00 left",
        ),
        ((1, 0, 4, 0.05), "1 of 4 done, 20.0 s each, 0:01:00 left"),
        ((7, 0, None, 3), "7 done, 3.0 a second"),
        ((0, 0, 4, 0), "0 of 4 done"),
    ],
)
def test_progress_tells_the_time_left_once_it_is_known(facts, text):
    assert describe(*facts) == text
