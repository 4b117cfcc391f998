"""A running server, as its clients see it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support.oracle import Answer

_HOLDINGS = ("running", "kv_blocks_held", "leases", "encoder_cache_bytes_held")


def wait_until(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(pause)
    return result


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments := list(arguments))) as pool:
        return list(pool.map(function, arguments))


class Endpoint:
    def __init__(self, url, key=None):
        self.url = url
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=url, timeout=300, headers=headers, verify=False, limits=httpx.Limits()
        )
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            _strict_response_validation=True,
        )
        self.model = self.client.models.list().data[0].id

    def chat(self, messages, max_tokens=32, temperature=0, stream=False, **fields):
        return self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"ignore_eos": True, "return_token_ids": True, **fields},
        )

    def answer(self, messages, tokens=32, **fields):
        return answer_of(self.chat(messages, tokens, **fields))

    def post(self, path="/v1/chat/completions", **body):
        return self.http.post(path, content=json.dumps(body))

    def refusal(self, messages, status=400, **fields):
        response = self.post(messages=messages, **{"max_tokens": 2} | fields)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def workers(self):
        return self.http.get("/cluster").json()["workers"]

    def spans(self, completion, name=None):
        spans = self.http.get(f"/cluster/requests/{completion.id}").json()["spans"]
        return [span for span in spans if name in (None, span["name"])]

    def holdings(self):
        return {(w["id"], key): w[key] for w in self.workers() for key in _HOLDINGS if w[key]}

    def assert_nothing_held(self):
        """Well within a lease's time, so that expiry cannot stand in for a release."""
        try:
            wait_until(lambda: not self.holdings(), seconds=10)
        except TimeoutError:
            raise AssertionError(f"still held: {self.holdings()}") from None


def answer_of(completion):
    return Answer(completion.prompt_token_ids, completion.choices[0].token_ids)


def tokens_of(chunks):
    return [chunk.choices[0].token_ids[0] for chunk in chunks]


def cached_tokens(completion):
    return completion.usage.prompt_tokens_details.cached_tokens
