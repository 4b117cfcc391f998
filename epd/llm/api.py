"""`LLM` and `MultimodalEncoder`."""

import atexit
import os
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from epd.config_file import make_config
from epd.errors import ConfigError, RequestError
from epd.frontend.answer import Delta
from epd.frontend.query import Query
from epd.llm.inputs import is_batch, query_of
from epd.llm.results import Choice, Result, result_of
from epd.llm.session import Session
from epd.protocol.handover import DisaggregatedParams, RequestType, checked
from epd.protocol.sampling import SamplingParams
from epd.router.attempt import AcceptedRequest

_HandedOver = Result | DisaggregatedParams
_Names = str | Sequence[str | None] | None  # of `lora_modules`: one for all inputs, or one each
Model = str | os.PathLike[str] | None


class _Stages:
    def __init__(self, model: Model, config: Model, settings: dict[str, Any]) -> None:
        given = {key: value for key, value in settings.items() if value is not None}
        given |= {"model": os.fspath(model)} if model else {}
        self._session = Session(make_config(Path(config) if config else None, given, str))
        self._finalizer = weakref.finalize(self, self._session.close)
        # Exit hooks run in reverse order, so this one runs before Ray's.
        atexit.register(self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers. Their handles end with them."""
        self._finalizer()

    def release(self, handed_over: _HandedOver | Sequence[_HandedOver]) -> None:
        """Free the tensors behind handles that will not be used, even another object's handles."""
        for each in handed_over if isinstance(handed_over, list | tuple) else [handed_over]:
            if not isinstance(each, Result | DisaggregatedParams):
                raise RequestError(f"release takes results or params, not {type(each).__name__}.")
            if params := each.disaggregated_params if isinstance(each, Result) else each:
                self._session.wait(self._session.release(checked(params)))

    def _adapted(self, queries: list[Query], lora: _Names) -> list[Query]:
        names, adapters = _each(lora, str, "lora", len(queries)), self._session.router.adapters
        if unknown := set(names) - {None, *adapters.served}:
            known = ", ".join(adapters.served) or "none"
            raise RequestError(f"lora_modules has no {min(unknown)!r}. It has {known}.", "lora")
        return [replace(q, lora=adapters.named(n)) for q, n in zip(queries, names, strict=True)]


class LLM(_Stages):
    """A model on workers of its own. `settings` are the keys of a config file.

    The topology may leave stages out, as "1P" and "1D" do, for a program that drives them itself.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        topology: str | None = None,
        config: Model = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, config, settings | {"topology": topology})

    def generate(
        self,
        inputs: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        disaggregated_params: DisaggregatedParams | Sequence[DisaggregatedParams] | None = None,
        request_type: RequestType | None = None,
        lora: _Names = None,
        progress: bool = True,
    ) -> Any:
        """A `Result` for one input, or a list of them for a list. A string is a raw prompt."""
        queries = _queries(inputs, sampling_params, disaggregated_params, request_type)
        results = self._session.batch(self._adapted(queries, lora), self._answer, progress)
        return results if is_batch(inputs) else results[0]

    def chat(
        self,
        messages: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Any,
    ) -> Any:
        """`generate` for a conversation or a list of them. A string is one user's message."""
        return self.generate(_as_chats(messages), sampling_params, **options)

    def generate_stream(
        self,
        inputs: Any,
        sampling_params: SamplingParams | None = None,
        *,
        disaggregated_params: DisaggregatedParams | None = None,
        request_type: RequestType | None = None,
        lora: str | None = None,
    ) -> AsyncIterator[Delta]:
        """One input's answer, a token at a time. Leaving the loop stops the work."""
        if is_batch(inputs):
            raise RequestError("A stream takes one input. Run several streams at once for a batch.")
        queries = _queries(inputs, sampling_params, disaggregated_params, request_type)
        return self._stream(self._adapted(queries, lora)[0])

    def chat_stream(
        self, messages: Any, sampling_params: SamplingParams | None = None, **options: Any
    ) -> AsyncIterator[Delta]:
        return self.generate_stream(_as_chats(messages), sampling_params, **options)

    async def _stream(self, query: Query) -> AsyncIterator[Delta]:
        """This is a method so that an open stream keeps the object and its workers alive."""
        async with aclosing(self._session.stream(query)) as deltas:
            async for delta in deltas:
                yield delta

    async def _answer(self, request: AcceptedRequest) -> Result:
        async with aclosing(self._session.router.stream(request)) as deltas:
            return result_of(request.plan.prompt.token_ids, [delta async for delta in deltas])


class MultimodalEncoder(_Stages):
    """The encode stage alone: it loads only the vision tower."""

    def __init__(
        self, model: Model = None, *, topology: str = "1E", config: Model = None, **settings: Any
    ) -> None:
        if set(topology.upper()) & set("PD"):
            raise ConfigError(f"An encoder's topology is a count of E, such as 2E, not {topology}.")
        super().__init__(model, config, settings | {"topology": topology})

    def generate(self, inputs: Any, *, lora: _Names = None, progress: bool = True) -> Any:
        """As `LLM.generate`. A `Result` has the prompt's token ids and its embeddings' handles."""
        queries = self._adapted(_queries(inputs, None, None, None), lora)
        results = self._session.batch(queries, self._encode, progress)
        return results if is_batch(inputs) else results[0]

    async def _encode(self, request: AcceptedRequest) -> Result:
        params = await self._session.router.encode(request)
        return Result(list(request.plan.prompt.token_ids), [Choice("", [], None)], params)


def _as_chats(messages: Any) -> Any:
    def as_chat(given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    return list(map(as_chat, messages)) if is_batch(messages) else as_chat(messages)


def _queries(
    inputs: Any, sampling: Any, params: Any, request_type: RequestType | None
) -> list[Query]:
    queries = [query_of(given) for given in (inputs if is_batch(inputs) else [inputs])]
    samplings = _each(sampling, SamplingParams, "sampling_params", len(queries))
    handovers = _each(params, DisaggregatedParams, "disaggregated_params", len(queries))
    for index, query in enumerate(queries):
        handover = handovers[index] or query.params
        handover = checked(handover) if handover else None
        if request_type:
            handover = replace(handover or DisaggregatedParams(), request_type=request_type)
        queries[index] = replace(
            query, sampling=samplings[index] or query.sampling, params=handover
        )
    return queries


def _each(given: Any, kind: type, name: str, count: int) -> Sequence[Any]:
    values = given if isinstance(given, list | tuple) else [given] * count
    if len(values) != count or not all(v is None or isinstance(v, kind) for v in values):
        raise RequestError(f"{name} must be one {kind.__name__}, or a list of {count}.", name)
    return values
