"""The routes and fields besides chat's own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import epd
from tests.support.endpoint import cached_tokens, wait_until
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise

GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


def test_completions_of_texts_and_of_token_ids(server, tiny_oracle):
    prompts = ["<|im_start|>Once", "Twice"]
    inputs = [tiny_oracle.tokenizer([prompt], return_tensors="pt") for prompt in prompts]
    expected = [tiny_oracle.generate(each, 16)[0] for each in inputs]
    ids = [each["input_ids"][0].tolist() for each in inputs]
    for given in (prompts, ids):
        completion = server.client.completions.create(
            model=server.model, prompt=given, n=2, **GREEDY
        )
        assert [(c.index, c.token_ids) for c in completion.choices] == [
            (i, expected[i // 2]) for i in range(4)
        ]
        assert completion.usage.total_tokens == 64 + sum(map(len, ids))
    assert (
        server.client.completions.create(model=server.model, prompt=ids[0], **GREEDY)
        .choices[0]
        .token_ids
        == expected[0]
    )


def test_a_streamed_completion_adds_up_with_echo_or_logprobs(server):
    client = server.client.copy(
        _extra_kwargs={"_strict_response_validation": False}
    )  # its type lacks a null finish_reason
    fields = {"model": server.model, "prompt": ["Once", "Twice"], **GREEDY}
    whole, texts = client.completions.create(**fields, logprobs=2).choices, ["", ""]
    for chunk in client.completions.create(**fields, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["Once" + whole[0].text, "Twice" + whole[1].text]
    logprobs = whole[0].logprobs
    assert [max(top, key=top.get) for top in logprobs.top_logprobs] == logprobs.tokens
    assert [len(top) for top in logprobs.top_logprobs] == [2] * 16
    assert logprobs.text_offset == sorted(logprobs.text_offset)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [10**6]},
        {"suffix": "x"},
        {"echo": True, "logprobs": 1},
    ],
)
def test_a_completion_that_cannot_be_is_refused(server, fields):
    response = server.post("/v1/completions", **{"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_tokenize_detokenize_and_version(server, tiny_oracle):
    messages = ask(noise(), "猫")
    assert (
        server.post("/tokenize", messages=messages).json()["tokens"]
        == tiny_oracle.greedy(messages, 1).prompt_token_ids
    )
    counted = server.post("/tokenize", prompt="<|im_start|>猫", return_token_strs=True).json()
    assert (counted["count"], counted["max_model_len"], counted["token_strs"][0]) == (
        4,
        2048,
        "<|im_start|>",
    )
    assert server.post("/detokenize", tokens=counted["tokens"]).json() == {
        "prompt": "<|im_start|>猫"
    }
    assert server.post("/detokenize", tokens=[-1]).status_code == 400
    assert server.http.get("/version").json() == {"version": epd.__version__}


def test_the_async_client_with_guidellms_fields(server):
    async def chunks():
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True
        ) as client:
            stream = await client.chat.completions.create(
                model=server.model,
                messages=[
                    {"role": "developer", "content": "x", "name": "a"},
                    {"role": "assistant", "content": None},
                    *ask("?"),
                ],
                stop=None,
                max_completion_tokens=3,
                logprobs=True,
                stream=True,
                stream_options={"include_usage": True, "continuous_usage_stats": True},
                extra_body={"ignore_eos": True},
            )
            return [chunk async for chunk in stream]

    assert [(len(c.choices), c.usage.completion_tokens) for c in asyncio.run(chunks())] == [
        (1, 1),
        (1, 2),
        (1, 3),
        (0, 3),
    ]


@pytest.mark.parametrize(
    ("sent", "kept"), [("trace-7", True), ("a b/c", False), ("x" * 200, False)]
)
def test_a_request_id_is_kept_if_it_is_plain(server, sent, kept):
    body = {"messages": ask("?"), "max_tokens": 1}
    response = server.http.post("/v1/chat/completions", json=body, headers={"x-request-id": sent})
    assert (response.headers["x-request-id"] == sent) == kept
    assert response.json()["id"] == f"chatcmpl-{response.headers['x-request-id']}"
    assert server.http.get(f"/cluster/requests/{response.json()['id']}").status_code == 200


def test_a_cache_salt_keeps_prefixes_apart(server):
    messages = ask(noise(), "?")
    hits = [cached_tokens(server.chat(messages, 1, cache_salt=salt)) for salt in ("a", "b", "a")]
    assert hits[0] == hits[1] == 0 < hits[2]


def test_a_lower_priority_number_goes_first(tiny):
    with serve_locally(tiny, "1EPD", max_num_seqs=1) as server, ThreadPoolExecutor(3) as pool:
        worker = server.local["EPD0"]
        with worker.compute.shut():
            for count, priority in enumerate((0, 5, -5), 1):
                pool.submit(server.chat, ask("?"), 1, priority=priority)
                wait_until(lambda count=count: len(worker.commands) == count)
        wait_until(lambda: len(worker.batches) == 3)
    assert [batch.chunks[0].sequence.request.job.priority[0] for batch in worker.batches] == [
        0,
        -5,
        5,
    ]


def test_a_chat_template_can_be_given_as_a_file(tiny, tmp_path):
    (path := tmp_path / "t.jinja").write_text("Q: {{ messages[0].content[0].text }}{{ mark }}")
    with serve_locally(tiny, "1EPD", chat_template=str(path)) as server:
        ids = server.answer(ask("why"), 1, chat_template_kwargs={"mark": "?"}).prompt_token_ids
        assert server.post("/detokenize", tokens=ids).json()["prompt"] == "Q: why?"
