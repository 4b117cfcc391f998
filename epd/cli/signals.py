"""Shut down cleanly on SIGINT and SIGTERM."""

import signal
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_on_signals() -> None:
    """The first signal raises KeyboardInterrupt. Later signals are ignored, so clean-up ends.

    Call this after Ray has started, which sets a handler of its own.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in _SIGNALS:
        signal.signal(each, stop)
