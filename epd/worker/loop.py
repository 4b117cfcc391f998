"""Run a pipeline: one thread computes, and one moves tensors and watches deadlines.

A single lock guards the pipeline and is never held during a forward pass, so commands, pulls and
status calls do not wait for compute.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from epd.errors import EpdError, WorkerError, WorkerLost
from epd.protocol.messages import Command, Counts, Event, Load
from epd.stages.stage import Work
from epd.worker.cores import CoreShare
from epd.worker.pipeline import Pipeline

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, pipeline: Pipeline, cores: CoreShare) -> None:
        self._pipeline = pipeline
        self._cores = cores
        pipeline.pace_with(cores.take)
        lock = threading.RLock()
        self._changed = threading.Condition(lock)  # wakes the step loop
        self._alert = threading.Condition(lock)  # wakes the watch loop
        self._outbox: queue.SimpleQueue[list[Event] | WorkerLost] = queue.SimpleQueue()
        self._post: Callable[[list[Event]], None] = self._outbox.put
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, args=[loop], name=loop.__name__, daemon=True)
            for loop in (self._step_loop, self._watch_loop)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, commands: Iterable[Command]) -> None:
        with self._changed, self._halting_on_error():
            for command in commands:
                self._pipeline.handle(command)
                self._settle()

    def link(self, joined: Mapping[str, bytes], departed: Iterable[str]) -> None:
        with self._alert:
            self._pipeline.transfers.link(joined, departed)
            self._alert.notify()

    def load(self) -> Load:
        with self._changed:
            return self._pipeline.load()

    def counts(self) -> Counts:
        with self._changed:
            return self._pipeline.counts()

    def events(self) -> Iterator[list[Event]]:
        """All requests' events, a step's worth at a time. Raises WorkerLost at the end."""
        while isinstance(events := self._outbox.get(), list):
            yield events
        raise events

    def divert(self, post: Callable[[list[Event]], None]) -> None:
        """Before `events`, which then only raises. The thread that makes events posts them."""
        with self._changed:
            while not (self._stopped or self._outbox.empty()):
                post(next(self.events()))
            self._post = post

    def stop(self) -> None:
        self._halt("it was stopped")
        for thread in self._threads:
            thread.join()
        self._pipeline.close()

    def _halt(self, cause: str) -> None:
        with self._changed:
            self._stopped = True
            self._outbox.put(WorkerLost(cause))
            self._changed.notify()
            self._alert.notify()

    def _run(self, loop: Callable[[], None]) -> None:
        with self._halting_on_error():
            loop()

    @contextmanager
    def _halting_on_error(self) -> Iterator[None]:
        """A fault of the worker's own ends its event stream, so that no request waits for ever."""
        try:
            yield
        except WorkerLost as error:
            self._halt(str(error))
        except Exception as error:
            logger.exception("The worker cannot go on.")
            self._halt(repr(error))

    def _step_loop(self) -> None:
        while work := self._wait_for_work():
            self._cores.take()
            try:
                result = work.run()
            except WorkerLost:
                raise
            except Exception as error:
                logger.exception("A forward pass failed.")
                failure = error if isinstance(error, EpdError) else WorkerError(repr(error))
                with self._changed:
                    work.fail(failure)
                    self._settle()
            else:
                with self._changed:
                    work.commit(result)
                    self._settle()

    def _wait_for_work(self) -> Work[Any] | None:
        with self._changed:
            while not self._stopped:
                work = self._pipeline.next_work()
                if self._settle() and not work:
                    continue  # a preemption may have let another request in
                if work:
                    return work
                self._cores.leave()
                self._changed.wait()
        return None

    def _watch_loop(self) -> None:
        pipeline = self._pipeline
        with self._alert:
            while not self._stopped:
                if pipeline.poll():
                    self._settle()
                self._alert.wait(pipeline.transfers.poll_seconds)

    def _settle(self) -> bool:
        if events := self._pipeline.settle():
            self._post(events)
        self._changed.notify()
        if self._pipeline.transfers.active:
            self._alert.notify()
        return bool(events)
