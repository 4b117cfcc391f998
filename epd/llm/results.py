"""What the Python API returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from epd.frontend.answer import Delta
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.sampling import FinishReason, Logprobs


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None if a later stage is to go on
    logprobs: list[Logprobs] | None = None
    reasoning: str | None = None  # a thinking model's thought, which `text` leaves out


@dataclass(frozen=True, slots=True)
class Result:
    """A result is also an input to the next stage. Its properties describe the first choice."""

    prompt_token_ids: list[int] = field(repr=False)
    choices: list[Choice]
    disaggregated_params: DisaggregatedParams | None = field(repr=False)
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason


def result_of(prompt_token_ids: Sequence[int], deltas: Sequence[Delta]) -> Result:
    answers = defaultdict(list)
    for delta in deltas:
        answers[delta.index].append(delta)
    choices = [
        Choice(
            "".join(delta.text for delta in own),
            [delta.token_id for delta in own],
            own[-1].finish_reason,
            [delta.logprobs for delta in own if delta.logprobs] or None,
            "".join(delta.reasoning or "" for delta in own) or None,
        )
        for _, own in sorted(answers.items())
    ]
    first = deltas[0]
    return Result(list(prompt_token_ids), choices, first.disaggregated_params, first.cached_tokens)
