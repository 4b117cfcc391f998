"""What has gone wrong for a request so far, and what follows from that."""

from epd.errors import Interrupted, Preempted, TransferFailed, Unavailable, WorkerDied, WorkerError
from epd.router.replicas import AttemptChannel, Replica

_DEATHS_BEFORE_ALONE = 2
_TOKENS_ALONE = 8  # if its workers live through these, it was not what killed the others
_MAX_INTERRUPTIONS = 8  # in a row, with no token between them


class RetryPolicy:
    def __init__(self) -> None:
        self.avoided: set[Replica] = set()
        self._deaths = self._interruptions = self._tokens_alone = 0

    @property
    def suspected(self) -> bool:
        """Whether it must run alone, so that it takes no other request with it a third time."""
        return self._deaths >= _DEATHS_BEFORE_ALONE

    def note_token(self) -> None:
        self._interruptions = 0
        if self.suspected:
            self._tokens_alone += 1
            if self._tokens_alone == _TOKENS_ALONE:
                self._deaths = self._tokens_alone = 0

    def note(self, error: Interrupted, channel: AttemptChannel) -> None:
        """Raises if the request is to have no further attempt."""
        if not channel.movable:
            raise error
        if isinstance(error, WorkerDied):
            if self.suspected:
                raise WorkerError(
                    "Three workers died while they held this request, the last with it alone."
                ) from error
            self._deaths += 1
        if isinstance(error, TransferFailed):
            self.avoided = channel.replicas
        self._interruptions += not isinstance(error, Preempted)
        if self._interruptions == _MAX_INTERRUPTIONS:
            raise Unavailable(
                f"The request was interrupted {_MAX_INTERRUPTIONS} times, last by this: {error}"
            ) from error
