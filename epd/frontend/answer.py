"""One choice of a request, as the gateway owns it: its tokens so far, and their text."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer

from epd.frontend.detokenizer import Detokenizer
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.messages import Token
from epd.protocol.sampling import FinishReason, Logprobs, SamplingParams


@dataclass(frozen=True, slots=True)
class Delta:
    """One token of an answer. Its text may be empty, or complete that of earlier tokens."""

    index: int  # of the choice
    token_id: int
    text: str
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's own stop string or token, if one ended it
    logprobs: Logprobs | None
    cached_tokens: int  # of the prompt
    disaggregated_params: DisaggregatedParams | None = field(default=None, repr=False)


class Answer:
    def __init__(self, index: int, tokenizer: Tokenizer, sampling: SamplingParams) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.finished = False
        self._sampling = sampling
        self._text = Detokenizer(
            tokenizer,
            sampling.stop,
            sampling.include_stop_str_in_output,
            sampling.skip_special_tokens,
        )

    def take(self, token: Token, cached: int, handover: DisaggregatedParams | None) -> Delta:
        self.tokens.append(token.token)
        text = ""
        if token.finish != "stop" or self._sampling.include_stop_str_in_output:
            text = self._text.push(token.token, len(self.tokens) > self._sampling.min_tokens)
        finish = "stop" if self._text.stopped else token.finish
        if finish or handover:
            self.finished = True
            text += self._text.flush()
        own = token.token if token.token in self._sampling.stop_token_ids else None
        reason = self._text.stopped or own
        return Delta(
            self.index, token.token, text, finish, reason, token.logprobs, cached, handover
        )
