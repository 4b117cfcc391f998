"""Which tokens a grammar allows next, through llguidance."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from epd.errors import RequestError
from epd.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Vocabulary:
    """The tokens as bytes, built on first use."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self._checkpoint = checkpoint
        self._size = size

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._checkpoint, self._size)

    def is_in_model(self, token: int) -> bool:
        return token < self._size

    def built(self) -> "Vocabulary":
        _ = self.tokenizer
        return self

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer = self._checkpoint.shared_tokenizer
        return LLTokenizer(
            tokenizer.to_str(),
            n_vocab=max(self._size, tokenizer.get_vocab_size()),
            eos_token=sorted(self._checkpoint.eos_token_ids()),
        )

    def token_bytes(self) -> list[bytes]:
        """By id. A token may be only part of a character."""
        return [self.tokenizer.decode_bytes([token]) for token in range(self.tokenizer.vocab_size)]


class GrammarMatcher:
    """One answer's place in its grammar. `allowed` catches up, so an answer can resume anywhere."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._consumed = 0

    def copy(self) -> "GrammarMatcher":
        other = GrammarMatcher(self._vocabulary, self._grammar)
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        other._consumed = self._consumed
        return other

    def compiles(self, **limits: int) -> bool:
        """Compile now, within llguidance's `limits`. Otherwise `allowed` compiles."""
        return not self._compile(**limits).is_error()

    def allowed(self, output: Sequence[int]) -> bytes:
        """A bit for each token, the lowest first, that may follow `output`."""
        matcher = self._after(output)
        bits: bytes = matcher.compute_bitmask()
        if matcher.is_error():
            cause = " ".join(matcher.get_error().partition("<non-verbose/>")[0].split())
            raise RequestError(f"the grammar cannot be followed: {cause:.300}")
        return bits

    def forced(self, output: Sequence[int], drafts: Sequence[int]) -> list[int]:
        """The tokens that must follow `output` and `drafts`. The matcher keeps only `output`."""
        matcher = self._after(output)
        if drafts:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(list(drafts))
        # A tokenizer may have tokens that the model has no embedding for.
        return list(takewhile(self._vocabulary.is_in_model, matcher.compute_ff_tokens()))

    def _after(self, output: Sequence[int]) -> "LLMatcher":
        matcher = self._matcher or self._compile()
        matcher.consume_tokens(list(output[self._consumed :]))
        self._consumed = len(output)
        return matcher

    def _compile(self, **limits: Any) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # A verbose error prints the parser's whole state, which can take seconds.
        own = LLParserLimits(verbose_errors=False, **limits)
        self._matcher = LLMatcher(
            self._vocabulary.tokenizer, self._grammar, log_level=0, limits=own
        )
        return self._matcher
