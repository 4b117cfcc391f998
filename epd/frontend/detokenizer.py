"""Tokens to text, one at a time: whole characters only, and nothing of a stop string.

The work for a token does not depend on how long the answer or a stop string is.
"""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"  # what an incomplete or invalid character decodes to
_MAX_WINDOW = 16  # tokens; valid text needs 8, for two characters of four bytes


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._window = _Window(tokenizer, skip_special_tokens)
        self._matchers = [_StopMatcher(string) for string in stop]
        self._keep_stop = keep_stop
        self._held = ""  # text that may turn out to begin a stop string
        self.stopped: str | None = None  # the stop string that ended the answer

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is certain now. Sets `stopped` at a stop string."""
        new = self._window.push(token)
        if not self._matchers:
            return new
        text, offset = self._held + new, len(self._held)
        found = [
            (offset + end, offset + end - len(matcher.stop), matcher.stop)
            for matcher in self._matchers
            if (end := matcher.feed(new))
        ]
        if found and may_stop:
            self._held = ""
            # The stop string that ends first wins, as if the text came a character at a time.
            end, start, self.stopped = min(found)
            return text[: end if self._keep_stop else start]
        safe = len(text) - max(matcher.matched for matcher in self._matchers)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text that was held back. Bytes of a character that was cut short are dropped."""
        held, self._held = self._held, ""
        return held


class _Window:
    """The last few tokens, decoded together since a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._tokens: list[int] = []
        self._context = 0  # leading tokens whose text has all been returned
        self._returned = 0  # characters of the window's text that have been returned
        self._invalid = 0  # replacement characters that left the window, and are not returned yet

    def push(self, token: int) -> str:
        """The new text, up to the last character that is known to be complete."""
        self._tokens.append(token)
        text: str = self._decode(self._tokens)
        new = text.rstrip(_REPLACEMENT)[self._returned :]
        self._returned += len(new)
        if new:
            new, self._invalid = _REPLACEMENT * self._invalid + new, 0
        if new and not text.endswith(_REPLACEMENT):
            del self._tokens[: self._context]
            self._context = len(self._tokens)
            self._returned = len(self._decode(self._tokens))
        # The token is decoded twice over, since some decoders strip the first token's space.
        elif not new and not self._decode([token, token]):
            self._tokens.pop()  # a skipped special token, or an id that has no text
        elif len(self._tokens) > _MAX_WINDOW:
            self._halve(max(len(text) - self._returned, 0))
        return new

    def _halve(self, pending: int) -> None:
        """Drop the older tokens of a run that does not end on a whole character.

        The text ends in `pending` replacement characters that have not been returned.
        """
        del self._tokens[: _MAX_WINDOW // 2]
        self._context = max(self._context - _MAX_WINDOW // 2, 0)
        text = self._decode(self._tokens)
        kept = min(pending, len(text) - len(text.rstrip(_REPLACEMENT)))
        self._invalid += pending - kept
        self._returned = len(text) - kept


class _StopMatcher:
    """Finds a stop string in text that comes in pieces, by Knuth, Morris and Pratt's method."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0  # the length of the longest proper prefix of `stop` that ends the text
        # For each matched length, the next shorter one. It is filled only as far as matches reach.
        self._fallback = [0, 0]

    def feed(self, text: str) -> int:
        """Where in `text` the stop string first ends, or 0 if it does not."""
        end = 0
        if self.matched or self.stop[0] in text:
            for position, character in enumerate(text, 1):
                self.matched = matched = self._extend(self.matched, character)
                if matched == len(self._fallback):
                    self._fallback.append(self._extend(self._fallback[-1], character))
                if matched == len(self.stop):
                    end, self.matched = end or position, self._fallback[matched]
        return end

    def _extend(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._fallback[matched]
        return matched + (self.stop[matched] == character)


def overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that is a proper prefix of the short `stop`."""
    return next(
        (n for n in range(min(len(text), len(stop) - 1), 0, -1) if stop[:n] == text[-n:]), 0
    )
