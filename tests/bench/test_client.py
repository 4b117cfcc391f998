"""Against streams as other servers write them."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from epd.bench.client import connect
from epd.bench.workloads import Workload, make_requests
from epd.errors import Unavailable

[REQUEST] = make_requests(Workload(max_tokens=5), 1, 0)
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def events(*chunks, form="data: {}\n\n"):
    return "".join(form.format(json.dumps(chunk, ensure_ascii=False)) for chunk in chunks).encode()


def answer(*pieces, status=200, key="secret"):
    """The result of a request to a server that writes these, or at None drops the connection."""

    async def models(request):
        if request.headers.get("authorization") != "Bearer secret":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        return web.json_response({"data": [{"id": 'a "model"'}]})

    async def chat(request):
        if (await request.json())["model"] != 'a "model"':
            raise web.HTTPNotFound
        await (response := web.StreamResponse(status=status)).prepare(request)
        for piece in pieces:
            if piece is None:
                request.transport.close()
            else:
                await response.write(piece)
            await asyncio.sleep(0)
        return response

    async def ask():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
        async with Server(app) as server, connect(f"127.0.0.1:{server.port}/v1/", key) as client:
            return await client.send(REQUEST)

    return asyncio.run(ask())


@pytest.mark.parametrize("form", ["data: {}\n\n", ": ping\r\n\r\nevent: x\r\ndata:{}\r\n\r\n"])
@pytest.mark.parametrize("size", [1, 10_000])
def test_only_chunks_with_output_are_timed_and_usage_gives_the_counts(form, size):
    chunks = [delta(role="assistant", content=None), delta(content=""), delta(content="é")]
    chunks += [delta(reasoning_content="hm"), delta(content="b c d"), delta("length"), USAGE]
    data = events(*chunks, form=form) + b"data: [DONE]\n\n"
    result = answer(*(data[start : start + size] for start in range(0, len(data), size)))
    assert result.error is None
    assert (len(result.token_times), result.output_tokens, result.prompt_tokens) == (3, 5, 7)
    assert result.start < result.token_times[0] <= result.token_times[-1] <= result.end


@pytest.mark.parametrize(
    ("pieces", "status", "cause"),
    [
        ([b'{"error": {"message": "Too\\nlong."}}'], 400, "HTTP 400: Too long"),
        ([b"<h1>Bad gateway</h1>"], 502, "HTTP 502: <h1>Bad gateway"),
        ([events(delta(content="a"), {"error": {"message": "It died."}})], 200, "It died"),
        ([events(delta(content="a"), USAGE)], 200, "ended before the answer"),
        ([events(delta(content="a")), None], 200, "not completed"),
        ([events(delta("length", content="a"))], 200, "no usage"),
        ([b"data: {oops\n\n"], 200, "not in OpenAI's format"),
        ([b"data: [1]\n\n"], 200, "not in OpenAI's format"),
    ],
)
def test_a_failure_is_a_result_that_names_its_cause(pieces, status, cause):
    assert cause in answer(*pieces, status=status).error


def test_an_answer_without_text_gets_no_early_first_token():
    result = answer(events(delta(role="assistant")), events(delta("length", content=""), USAGE))
    assert (result.error, result.first_token) == (None, result.end - result.start)


def test_a_wrong_key_is_named():
    with pytest.raises(Unavailable, match=r"HTTP 401: Wrong key.*--api-key"):
        answer(key="other")
