import json
import logging
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from epd.protocol.messages import Release
from tests.support.endpoint import wait_until
from tests.support.local import serve_locally
from tests.support.pictures import ask, image_part, noise

PAGE = "https://page.test"


@pytest.fixture(scope="module")
def keyed(tiny):
    settings = {"api_key": "sesame", "allowed_origins": [PAGE], "max_body_bytes": 20_000}
    with serve_locally(tiny, "1EPD", **settings) as server:
        yield server


def test_the_key_covers_every_route_but_health_and_metrics(keyed):
    routes = keyed.http.get("/openapi.json").json()["paths"] | {
        "/openapi.json": {"get": 0},
        "/other": {"get": 0},
    }
    with httpx.Client(base_url=keyed.url, verify=False) as stranger:
        for header in ("", "Bearer sesam", "Basic sesame", "Bearer é".encode()):
            statuses = {
                path: stranger.request(method, path, headers={"authorization": header}).status_code
                for path, methods in routes.items()
                for method in methods
            }
            assert {path for path, status in statuses.items() if status != 401} == {
                "/health",
                "/metrics",
            }
    assert keyed.chat(ask("?"), 1).choices


@pytest.mark.parametrize(("origin", "allowed"), [(PAGE, PAGE), ("https://other.test", None)])
def test_cors_lets_the_listed_origins_in_and_needs_no_key_to_ask(keyed, origin, allowed):
    asking = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    response = httpx.options(f"{keyed.url}/v1/chat/completions", headers=asking, verify=False)
    assert response.headers.get("access-control-allow-origin") == allowed


def test_a_body_over_the_limit_is_a_413_declared_or_not(keyed):
    for content in (bytes(20_001), iter([bytes(15_000)] * 2)):
        response = keyed.http.post("/v1/chat/completions", content=content)
        assert (response.status_code, "max_body_bytes" in response.text) == (413, True)


def test_beyond_loopback_without_a_key_there_is_a_warning_and_no_scaling(tiny, caplog):
    with serve_locally(tiny, "1EPD", host="0.0.0.0") as server:
        assert server.post("/cluster/scale", topology="2EPD").status_code == 403
    assert "--api-key" in caplog.text


@pytest.mark.slow
def test_f4_two_hundred_images_at_once_are_answered_or_told_to_retry(tiny):
    def send(_):
        response = server.post(messages=ask(noise(), "?", detail="low"), max_tokens=4)
        return response.status_code, response.headers.get("retry-after")

    with serve_locally(tiny, max_queued_requests=50) as server, ThreadPoolExecutor(200) as pool:
        with server.local["E0"].compute.shut():
            futures = [pool.submit(send, n) for n in range(200)]
            wait_until(lambda: sum(future.done() for future in futures) == 150)
            assert server.http.get("/health").status_code == 200
        assert Counter(future.result() for future in futures) == {(200, None): 50, (429, "1"): 150}


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_no_worker_and_loses_nothing(server):
    fields = {"n": 16, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps({"messages": ask("?"), "stream": True, **fields})
    head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.http.base_url.port))
        connection.sendall((head + body).encode())
        wait_until(lambda: any(isinstance(c, Release) for c in server.local["D0"].commands))
        server.assert_nothing_held()
        assert len(server.local["D0"].batches) < 499
        assert server.chat(ask("Meanwhile"), 4).choices
        assert connection.makefile("rb").read().count(b'"finish_reason"') == 16 * 500


def test_an_error_in_mid_stream_is_an_error_event(server, monkeypatch):
    with server.local["D0"].compute.shut():
        stream = server.chat(ask("?"), stream=True)
        monkeypatch.setattr("epd.engine.sampling.sampler._choose", None)
    assert next(stream).choices
    with pytest.raises(openai.APIError, match="TypeError"):
        list(stream)


def test_logs_hold_no_prompt_media_or_key(keyed, caplog, monkeypatch):
    with caplog.at_level(logging.DEBUG, "epd"), caplog.at_level(logging.DEBUG, "uvicorn.error"):
        keyed.chat(ask("private words"), 1)
        keyed.refusal(ask(image_part("data:;base64,private!")))
        keyed.refusal(ask("?"), structured_outputs={"regex": "(private"})
        monkeypatch.setattr(
            "epd.frontend.planner._characters", lambda chat: int(chat.messages[0].content[0])
        )
        keyed.refusal(ask("private words"), status=500)
    assert "ValueError" in caplog.text
    assert "private" not in caplog.text
    assert "sesame" not in caplog.text


def test_an_ipv6_address_is_written_in_brackets(tiny):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this system has no IPv6")
    with serve_locally(tiny, "1EPD", host="::1") as server:
        assert server.url.startswith("http://[::1]:")
        assert server.chat(ask("?"), 1).choices
