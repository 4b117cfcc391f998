"""Which tokens a grammar allows next, through llguidance."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from epd.errors import EpdError, RequestError, WorkerError
from epd.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)


class Vocabulary:
    """The tokens as bytes, built on first use."""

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
        """This works for a token that is only part of a character too."""
        data: bytes = self.tokenizer.decode_bytes([token])
        return data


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


class GrammarCompiler:
    """Compiles grammars on threads of its own, so that no step waits for one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Two, so that one slow grammar does not hold up all others.
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._compiling: dict[str, Future[bytes]] = {}  # by request
        self._finished: deque[tuple[str, Future[bytes]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._compiling)

    @property
    def has_finished(self) -> bool:
        return bool(self._finished)

    def warm_up(self) -> None:
        """Build the vocabulary now: llguidance holds the GIL for that, which would stall steps.

        If it cannot be built, only the requests with a grammar will fail.
        """
        self._threads.submit(lambda: self._vocabulary.tokenizer).exception()

    def compile(self, request_id: str, grammar: str, output: Sequence[int]) -> GrammarMatcher:
        """A matcher that has followed `output`. Do not use it before `take_finished` names it."""
        matcher = GrammarMatcher(self._vocabulary, grammar)
        self._compiling[request_id] = future = self._threads.submit(matcher.allowed, output)
        future.add_done_callback(lambda _: self._finished.append((request_id, future)))
        return matcher

    def cancel(self, request_id: str) -> None:
        if future := self._compiling.pop(request_id, None):
            future.cancel()

    def take_finished(self) -> Iterator[tuple[str, EpdError | None]]:
        """Each request whose matcher is ready, or else with the reason why it never will be."""
        while self._finished:
            request_id, future = self._finished.popleft()
            if self._compiling.get(request_id) is not future:  # cancelled
                continue
            del self._compiling[request_id]
            if (error := future.exception()) is None or isinstance(error, EpdError):
                yield request_id, error
            else:
                logger.error("A grammar could not be compiled.", exc_info=error)
                yield request_id, WorkerError(repr(error))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
