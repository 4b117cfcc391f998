"""Send a streamed request to an OpenAI-compatible server, and time its tokens.

aiohttp parses HTTP in C, which matters when the client shares the server's cores.
"""

import io
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from epd.bench.workloads import Kind, SampleRequest
from epd.errors import ConfigError, Unavailable

_CONNECT_SECONDS = 15
_SILENT_SECONDS = 3600  # a queue of pictures on a CPU is slow, and not dead
_OUTPUT = ("content", "reasoning_content", "reasoning", "tool_calls")
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(slots=True)
class Result:
    """What became of a request. Times are `time.perf_counter()`'s, and counts are the server's."""

    kind: Kind
    max_tokens: int
    start: float
    end: float = 0.0
    token_times: list[float] = field(default_factory=list)  # of the chunks that had output
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    id: str | None = None  # the completion's
    error: str | None = None

    @property
    def first_token(self) -> float:
        """TTFT in seconds. An answer without text, such as half a character, counts to its end."""
        return (self.token_times[0] if self.token_times else self.end) - self.start

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times)]


class _Failed(Exception):
    """The server answered, but not with a whole completion."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self.url = url  # up to and with /v1
        self.model = model
        self._session = session
        self._opening = f'{{"model": {json.dumps(model)}, '.encode()

    async def send(self, request: SampleRequest) -> Result:
        """A failure is the result's `error`. Cancelling the call closes the stream."""
        body = io.BytesIO(self._opening + request.body[1:])
        result = Result(request.kind, request.max_tokens, time.perf_counter())
        try:
            async with self._session.post(f"{self.url}/chat/completions", data=body) as response:
                await _check_status(response)
                await _read_stream(response, result)
        except (_Failed, *_BROKEN) as error:
            result.error = _one_line(error)
        except _MALFORMED as error:
            result.error = f"a chunk is not in OpenAI's format ({_one_line(error)})"
        result.end = time.perf_counter()
        return result


@asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, model: str | None = None
) -> AsyncIterator[Client]:
    """Without a `model`, requests name the first that the server lists."""
    base = _base_of(url)
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key.strip()}"
    async with aiohttp.ClientSession(
        # No keep-alive: a connection that the server closes as it is reused would be a failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS),
        headers=headers,
    ) as session:
        yield Client(session, base, model or await _first_model(session, base))


def _base_of(url: str) -> str:
    whole = url if "://" in url else f"http://{url}"
    if "@" in whole.split("/")[2]:  # it would be printed, and saved in reports
        raise ConfigError("--url cannot hold a password; give --api-key.")
    with suppress(ValueError):
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return whole.rstrip("/").removesuffix("/v1") + "/v1"
    raise ConfigError(f"--url: {url!r} is not an address such as http://127.0.0.1:8000.")


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(
            f"{url}/models", timeout=aiohttp.ClientTimeout(_CONNECT_SECONDS)
        ) as response:
            await _check_status(response)
            return str(json.loads(await response.read())["data"][0]["id"])
    except _BROKEN as error:
        raise Unavailable(
            f"No server answers at {url} ({_one_line(error)}). "
            "Start one with `epd serve`, or give --url."
        ) from None
    except (_Failed, *_MALFORMED) as error:
        raise Unavailable(
            f"{url}/models names no model ({_one_line(error)}). "
            "Check --url and --api-key, or give --model."
        ) from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            cause = _message(json.loads(text))
        except _MALFORMED:
            cause = text or str(response.reason)
        raise _Failed(f"HTTP {response.status}: {cause}")


async def _read_stream(response: aiohttp.ClientResponse, result: Result) -> None:
    finished, usage, rest = False, None, b""
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (event := line[5:].strip()) in (b"", b"[DONE]"):
                continue
            chunk = json.loads(event)
            if chunk.get("error"):
                raise _Failed(_message(chunk))
            result.id, usage = result.id or chunk.get("id"), chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                if any(map((choice.get("delta") or {}).get, _OUTPUT)):
                    result.token_times.append(now)
                finished = finished or bool(choice.get("finish_reason"))
    if not finished:
        raise _Failed("the stream ended before the answer did")
    if not usage:
        raise _Failed("the stream had no usage, so its tokens cannot be counted")
    result.prompt_tokens = int(usage["prompt_tokens"])
    result.output_tokens = int(usage["completion_tokens"])
    result.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _message(answer: Any) -> str:
    error = answer["error"]
    return str(error["message"] if isinstance(error, dict) else error)


def _one_line(error: Exception) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(error)[:300])
    return " ".join(text.split()).rstrip(".") or type(error).__name__
