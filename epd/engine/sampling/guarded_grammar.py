"""Follow a large grammar in a process of its own, so that no step of it can hang the worker.

llguidance limits a step's work, but checks only between two derivatives of a regular expression,
and one derivative takes time and memory in the square of the expression's size. The gateway's
trial cannot find such a step, which may lie behind any choice that the model makes.
"""

import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from weakref import finalize

from epd.engine.sampling.grammar import GrammarMatcher, Vocabulary
from epd.errors import EpdError, RequestError
from epd.sandbox.fork_server import Dedicated, ForkServer
from epd.sandbox.limits import Lane, Limits

# A grammar within these limits stays in the worker, and saves a round trip for each token.
_SMALL_CHARACTERS = 64 << 10
_SMALL = {"initial_lexer_fuel": 20_000, "max_grammar_size": 10_000}
_STEP_SECONDS = 0.5  # of CPU time, for one token of a large grammar
_LANE = Lane("grammar", "Following the grammar")


@dataclass
class _Matchers:
    """The state of a request's process. Each of the request's choices has a matcher."""

    vocabulary: Vocabulary
    matchers: dict[int, GrammarMatcher] = field(default_factory=dict)
    outputs: dict[int, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.vocabulary.built()

    def start(self, key: int, grammar: str, output: list[int]) -> bytes:
        self.matchers[key], self.outputs[key] = GrammarMatcher(self.vocabulary, grammar), output
        return self.matchers[key].allowed(output)

    def copy(self, key: int, new_key: int, unused: list[int]) -> None:
        for old in unused:
            del self.matchers[old], self.outputs[old]
        self.matchers[new_key] = self.matchers[key].copy()
        self.outputs[new_key] = self.outputs[key].copy()

    def step(self, key: int, new: list[int]) -> bytes:
        self.outputs[key] += new
        signal.setitimer(signal.ITIMER_PROF, _STEP_SECONDS)  # its signal ends the process
        try:
            return self.matchers[key].allowed(self.outputs[key])
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def matcher_server(vocabulary: Vocabulary, limits: Limits) -> ForkServer[_Matchers]:
    return ForkServer(partial(_Matchers, vocabulary), limits)


class _RemoteMatcher:
    """A handle to a matcher of `_Matchers`. The process ends with the last handle."""

    _keys = count()

    def __init__(self, process: Dedicated[_Matchers], unused: list[int], sent: int) -> None:
        self._process = process
        self._unused = unused  # the keys of handles that are gone
        self._sent = sent  # tokens of the output
        self._key = next(self._keys)
        finalize(self, unused.append, self._key)

    def start(self, grammar: str, output: Sequence[int]) -> bytes:
        return self._process.call(_LANE, _Matchers.start, self._key, grammar, list(output))

    def copy(self) -> "_RemoteMatcher":
        other = _RemoteMatcher(self._process, self._unused, self._sent)
        unused = [self._unused.pop() for _ in range(len(self._unused))]
        # If the process has died, the copy's next step reports that, and fails only its request.
        with suppress(EpdError):
            self._process.call(_LANE, _Matchers.copy, self._key, other._key, unused)
        return other

    def allowed(self, output: Sequence[int]) -> bytes:
        new, self._sent = list(output[self._sent :]), len(output)
        try:
            return self._process.call(_LANE, _Matchers.step, self._key, new)
        except EpdError as error:  # any other kind would fail the step's whole batch
            raise RequestError(str(error)) from None


class GuardedMatcher:
    """A `GrammarMatcher` for a worker. The first call of `allowed` compiles, and may take long."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, server: ForkServer[_Matchers]) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._server = server
        self._matcher: GrammarMatcher | _RemoteMatcher | None = None

    def copy(self) -> "GuardedMatcher":
        other = GuardedMatcher(self._vocabulary, self._grammar, self._server)
        other._matcher = self._matcher and self._matcher.copy()
        return other

    def allowed(self, output: Sequence[int]) -> bytes:
        if self._matcher:
            return self._matcher.allowed(output)
        local = GrammarMatcher(self._vocabulary, self._grammar)
        if len(self._grammar) <= _SMALL_CHARACTERS and local.compiles(**_SMALL):
            self._matcher = local
            return local.allowed(output)
        self._matcher = remote = _RemoteMatcher(Dedicated(self._server), [], len(output))
        return remote.start(self._grammar, output)

    def forced(self, output: Sequence[int], drafts: Sequence[int]) -> list[int]:
        """None for a large grammar: the worker asks under its lock, and must not wait there."""
        matcher = self._matcher
        return matcher.forced(output, drafts) if isinstance(matcher, GrammarMatcher) else []
