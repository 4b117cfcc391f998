"""Tokens to text, one at a time: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._text_of = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._stop = stop
        self._keep_stop = keep_stop
        # A token's text can depend on the token before it, so a short window is decoded each time.
        self._window: list[int] = []
        self._context = 0  # leading tokens of the window that are there only for that
        self._taken = 0  # characters of the window's text that have been taken
        self._held = ""  # may turn out to begin a stop string
        self.stopped: str | None = None  # by this string

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is certain now. Sets `stopped` at a stop string."""
        text = self._held + self._decode(token)
        if not self._stop:
            return text
        # The one that is complete first, as if the text had come a character at a time.
        found = [(at + len(s), at, s) for s in self._stop if (at := text.find(s)) >= 0]
        if found and may_stop:
            self._held = ""
            end, start, self.stopped = min(found)
            return text[: end if self._keep_stop else start]
        safe = len(text) - max((overlap(text, stop) for stop in self._stop), default=0)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. The bytes of a character that the answer cut short are dropped."""
        held, self._held = self._held, ""
        return held

    def _decode(self, token: int) -> str:
        self._window.append(token)
        text: str = self._text_of(self._window)
        new = text.rstrip(_INCOMPLETE)[self._taken :]
        self._taken += len(new)
        if new and not text.endswith(_INCOMPLETE):
            del self._window[: self._context]
            self._context = len(self._window)
            self._taken = len(self._text_of(self._window))
        return new


def overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`, and is not all of it."""
    return next(
        (n for n in range(min(len(text), len(stop) - 1), 0, -1) if stop[:n] == text[-n:]), 0
    )
