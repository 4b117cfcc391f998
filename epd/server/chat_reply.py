"""The answer of /v1/chat/completions."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence

from epd.errors import RequestError
from epd.frontend.answer import Delta
from epd.frontend.query import Query
from epd.frontend.tool_calls import CallPiece, Reader
from epd.protocol.sampling import Logprobs
from epd.router.attempt import AcceptedRequest
from epd.server.reply import Json, Reply, Service
from epd.server.schemas import ChatRequest
from epd.server.tool_use import ToolUse


class ChatReply(Reply):
    prefix = "chatcmpl"
    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest, request_id: str) -> None:
        super().__init__(service, body, request_id)
        self._chat = body
        self._tools = ToolUse(body, service.router.planner.template.has_tool_format)
        self._readers: dict[int, Reader] = defaultdict(self._tools.reader)

    @property
    def has_form(self) -> bool:
        return self._tools.constrains or super().has_form

    def grammar(self) -> str | None:
        if self._tools.constrains:
            return self._tools.grammar(self.service.router.planner.vocabulary)
        return super().grammar()

    def queries(self) -> list[Query]:
        body = self._chat
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = body.chat(body.messages, with_tools=body.tool_choice != "none")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return [body.query(chat, logprobs, media_options=body.media_options())]

    def content(
        self, index: int, request: AcceptedRequest, deltas: Sequence[Delta], whole: bool
    ) -> Json:
        message: Json = {} if index in self._readers else {"role": "assistant"}
        reader, finish = self._readers[index], deltas[-1].finish_reason
        pieces = list(reader.read("".join(delta.text for delta in deltas), last=bool(finish)))
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        message["content"] = text or (None if reader.calls else "")
        if calls := _calls((p for p in pieces if isinstance(p, CallPiece)), whole):
            message["tool_calls"] = calls
        content: Json = {"message": message | {"refusal": None}} if whole else {"delta": message}
        if finish == "stop" and reader.calls and deltas[-1].stop_reason is None:  # or one is cut
            content["finish_reason"] = "tool_calls"
        entries = [self._entry(d.token_id, d.logprobs) for d in deltas if d.logprobs]
        return content | {"logprobs": {"content": entries, "refusal": None} if entries else None}

    def _entry(self, token: int, logprobs: Logprobs) -> Json:
        def describe(token: int, logprob: float) -> Json:
            text, data = self.token_text(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        return describe(token, logprobs.chosen) | {
            "top_logprobs": [describe(*t) for t in logprobs.top]
        }


def _calls(pieces: Iterable[CallPiece], whole: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.name is not None:
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            call["function"]["name"] = piece.name
    return [call if whole else {"index": index, **call} for index, call in calls.items()]
