"""A thread that polls the transfers of a process without a worker loop, and their lock."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from epd.transfer.transfers import Transfers


class ProgressThread:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="progress", daemon=True)
        self._thread.start()

    @contextmanager
    def transfers(self) -> Iterator[Transfers]:
        with self._lock:
            yield self._transfers
        self._transfers.wake()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Within `transfers`, around slow work that touches no shared state."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def close(self) -> None:
        with self.transfers() as transfers:
            self._closed = True
            transfers.close()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._closed:
                    return
                self._transfers.poll()
            self._transfers.wait()
