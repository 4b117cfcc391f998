"""Which tokens a grammar allows next, through llguidance."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from epd.errors import RequestError
from epd.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Vocabulary:
    """The tokens as bytes. It is built on first use, since many servers never see a grammar."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self._checkpoint = checkpoint
        self._size = size

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer = self._checkpoint.tokenizer()
        return LLTokenizer(
            tokenizer.to_str(),
            n_vocab=max(self._size, tokenizer.get_vocab_size()),
            eos_token=sorted(self._checkpoint.eos_token_ids()),
        )

    def bytes_of(self, token: int) -> bytes:
        """Also of a token that is only part of a character."""
        data: bytes = self.tokenizer.decode_bytes([token])
        return data


class GrammarMatcher:
    """One answer's place in its grammar. It catches up by itself, so it can start anywhere."""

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

    def allowed(self, output: Sequence[int]) -> bytes:
        """A bit for each token, the lowest first, that may follow `output`."""
        from llguidance import LLMatcher

        if self._matcher is None:
            self._matcher = LLMatcher(self._vocabulary.tokenizer, self._grammar, log_level=0)
        self._matcher.consume_tokens(list(output[self._consumed :]))
        self._consumed = len(output)
        bits: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())
            raise RequestError(f"the grammar cannot be followed: {cause:.300}")
        return bits
