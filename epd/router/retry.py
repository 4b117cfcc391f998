"""What has gone wrong for a request so far, and whether it gets another attempt."""

from epd.errors import Interrupted, Preempted, TransferFailed, Unavailable, WorkerDied, WorkerError
from epd.router.quarantine import half
from epd.router.replicas import AttemptChannel, Replica

_DEATHS_BEFORE_TRIAL = 2
_MAX_INTERRUPTIONS = 8  # in a row, with no token between them


class RetryPolicy:
    def __init__(self) -> None:
        self.avoided: set[Replica] = set()
        self.group_size: int | None = None  # of a suspect's next trial; None before its first
        self._deaths = self._interruptions = 0

    @property
    def suspected(self) -> bool:
        """Whether the request may be what kills workers, and must resume in the quarantine."""
        return self._deaths >= _DEATHS_BEFORE_TRIAL

    def acquit(self) -> None:
        self._deaths, self.group_size = 0, None

    def note_token(self) -> None:
        self._interruptions = 0

    def note(self, error: Interrupted, channel: AttemptChannel) -> None:
        """Raises if the request is to have no further attempt."""
        if not channel.movable:
            raise error
        if isinstance(error, WorkerDied):
            on_trial = self.suspected
            self._deaths += 1
            if on_trial:  # halving bounds these deaths, so they do not count as interruptions
                self._note_failed_trial(channel.trial_size, error)
                return
        if isinstance(error, TransferFailed):
            self.avoided = channel.replicas
        self._interruptions += not isinstance(error, Preempted)
        if self._interruptions == _MAX_INTERRUPTIONS:
            raise Unavailable(
                f"The request was interrupted {_MAX_INTERRUPTIONS} times, last by this: {error}"
            ) from error

    def _note_failed_trial(self, size: int, error: WorkerDied) -> None:
        if size == 1:
            count = "Three" if self._deaths == 3 else self._deaths
            raise WorkerError(
                f"{count} workers died while they held this request, the last with it alone."
            ) from error
        self.group_size = half(size)
