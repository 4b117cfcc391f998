"""When work on an item must stop: its time is up, or no one waits for it any more."""

import time

from epd.errors import RequestError


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def cancel(self) -> None:
        self._end = 0.0

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise RequestError(
                f"it was not decoded within {self._seconds:g} s (media_decode_seconds)."
            )
