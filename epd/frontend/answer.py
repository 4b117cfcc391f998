"""One choice of a request: its tokens so far, and their text. The gateway keeps this state."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer

from epd.frontend.detokenizer import Detokenizer
from epd.frontend.parsers.reasoning import ReasoningParser, Thought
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
    reasoning: str | None = None  # for a token inside the thought, in place of `text`


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a request's tokens become text, beyond what its `SamplingParams` say."""

    thought: Thought | None = None  # set if reasoning is kept apart from the text
    # If set, only these special tokens are skipped, since a tool parser must see the others.
    skipped_ids: frozenset[int] | None = None


class Answer:
    def __init__(
        self, index: int, tokenizer: Tokenizer, sampling: SamplingParams, options: TextOptions
    ) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.finished = False
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._skipped_ids = options.skipped_ids or frozenset()
        skips_all = sampling.skip_special_tokens and options.skipped_ids is None
        keeps_stop = sampling.include_stop_str_in_output
        self._text = Detokenizer(tokenizer, sampling.stop, keeps_stop, skips_all)
        # Stop strings are meant for the answer, so the thought's detokenizer has none.
        self._thought_text = Detokenizer(tokenizer, (), False, sampling.skip_special_tokens)
        self._reasoning = ReasoningParser(options.thought) if options.thought else None
        self._layout = 0  # characters to drop from the start of the text that is yet to come

    def take(self, token: Token, cached: int, handover: DisaggregatedParams | None) -> Delta:
        self.tokens.append(token.token)
        shown = token.finish != "stop" or self._sampling.include_stop_str_in_output
        may_stop = len(self.tokens) > self._sampling.min_tokens
        text, reasoning, stop = "", None, None
        if self._reasoning and (marker := self._reasoning.take_marker(token.token)):
            stop = marker if may_stop and marker in self._sampling.stop else None
        elif self._reasoning and self._reasoning.thinking:
            reasoning = self._reasoning.trim(self._thought_text.push(token.token) if shown else "")
        elif shown:
            text, stop = self._push(token.token, may_stop), self._text.stopped
        finish = "stop" if stop else token.finish
        if finish or handover:
            self.finished = True
            text += self._text.flush()
        text, self._layout = text[self._layout :], max(self._layout - len(text), 0)
        reason = stop or (token.token if token.token in self._sampling.stop_token_ids else None)
        return Delta(
            self.index,
            token.token,
            text,
            finish,
            reason,
            token.logprobs,
            cached,
            handover,
            reasoning,
        )

    def _push(self, token: int, may_stop: bool) -> str:
        if token in self._skipped_ids:
            return ""
        if self._reasoning and self._reasoning.at_start_of_answer:
            piece = self._tokenizer.decode([token], skip_special_tokens=False)
            layout = self._reasoning.layout_in(piece)
            if 0 < layout == len(piece):
                return ""  # not pushed, or a stop string of "\n" would end the answer here
            self._layout += layout
        return self._text.push(token, may_stop)
