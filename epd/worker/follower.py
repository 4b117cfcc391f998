"""A rank other than 0. It decides nothing: it computes rank 0's steps and moves its own KV."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import numpy as np

from epd.engine.runner import Runner
from epd.errors import WorkerLost
from epd.layers.ranks import Topic
from epd.transfer.extents import total
from epd.transfer.peer import CopyCommand, PullCommand, PullResult
from epd.transfer.progress import ProgressThread
from epd.transfer.pulls import Pull, Read
from epd.transfer.region import LocalRegion
from epd.transfer.transfers import Transfers

logger = logging.getLogger(__name__)


class Follower:
    def __init__(self, runner: Runner, region: LocalRegion, transfers: Transfers) -> None:
        self._ranks = runner.decoder.ranks
        self._region = region
        self.probe = transfers.probe
        self._progress = ProgressThread(transfers)
        self._threads = [
            threading.Thread(target=self._run, args=[loop], daemon=True)
            for loop in (runner.follow, self._take_orders)
        ]
        for thread in self._threads:
            thread.start()

    def link(self, joined: Mapping[str, bytes], departed: Iterable[str]) -> None:
        with self._progress.transfers() as transfers:
            transfers.link(joined, departed)

    def join(self) -> None:
        """Wait until rank 0 has stopped."""
        for thread in self._threads:
            thread.join()
        self._progress.close()

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except WorkerLost:
            pass
        except Exception as error:
            logger.exception("Rank %d cannot go on.", self._ranks.rank)
            self._report(WorkerLost(f"its rank {self._ranks.rank} failed: {error!r}"))

    def _take_orders(self) -> None:
        while order := self._ranks.receive(0, Topic.ORDER):
            if isinstance(order, CopyCommand):
                self._region.copy_out(
                    order.extents, data := np.empty(total(order.extents), np.uint8)
                )
                self._report(data)
            else:
                self._pull(order)
        self._report(None)

    def _pull(self, order: PullCommand) -> None:
        def on_settled(pull: Pull) -> None:
            self._report(PullResult(order.number, pull.error))

        read = Read(order.handle, self._region, order.targets, order.wanted)
        with self._progress.transfers() as transfers:
            transfers.pulls.pull([read], order.agents, on_settled, finish=False)

    def _report(self, report: object) -> None:
        with suppress(WorkerLost):
            self._ranks.send(0, Topic.REPORT, report)
