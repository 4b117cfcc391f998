"""A deployment, with its event loop on a thread of its own, for programs that have none."""

import asyncio
import threading
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from epd.cluster.deployment import DeploymentSpec, deploy
from epd.config import Config
from epd.errors import Unavailable, WorkerLost
from epd.frontend.answer import Delta
from epd.frontend.query import Query
from epd.llm.results import Result
from epd.protocol.handover import DisaggregatedParams
from epd.router.attempt import AcceptedRequest

Value = TypeVar("Value")


class Session:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._loop = loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="epd", daemon=True)
        with ExitStack() as stack:
            stack.callback(loop.close)
            deployment = stack.enter_context(deploy(DeploymentSpec(config)))
            self.router = deployment.router
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            running = AsyncExitStack()
            stack.callback(lambda: self.wait(_end(running)))
            self.wait(running.enter_async_context(deployment.running()))
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def batch(
        self,
        queries: Sequence[Query],
        run: Callable[[AcceptedRequest], Awaitable[Result]],
        progress: bool,
    ) -> list[Result]:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        hidden = not progress or len(queries) < 2
        with Progress(*columns, console=Console(stderr=True), disable=hidden) as bar:
            task = bar.add_task("Requests", total=len(queries))
            return self.wait(self._batch(queries, run, lambda: bar.advance(task)))

    async def stream(self, query: Query) -> AsyncGenerator[Delta, None]:
        """Runs in the caller's event loop, and relays deltas from the session's loop."""
        caller = asyncio.get_running_loop()
        deltas: asyncio.Queue[Delta | None] = asyncio.Queue()

        def deliver(delta: Delta | None) -> None:
            with suppress(RuntimeError):  # the caller's loop has ended
                caller.call_soon_threadsafe(deltas.put_nowait, delta)

        async def forward() -> None:
            async with aclosing(self.router.stream(await self._accept(query))) as stream:
                async for delta in stream:
                    deliver(delta)

        future = self._start(forward())
        future.add_done_callback(lambda _: deliver(None))
        try:
            while delta := await deltas.get():
                yield delta
            future.result()
        finally:
            future.cancel()

    async def release(self, params: DisaggregatedParams) -> None:
        self.router.decline(params)
        for replica in self.router.registry.ready():
            with suppress(WorkerLost):
                await replica.worker.load()  # returns once the worker has handled the Decline

    def _start(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        if self._loop.is_closed():
            work.close()
            raise Unavailable("This object has been closed.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _accept(self, query: Query) -> AcceptedRequest:
        return await self.router.accept(uuid.uuid4().hex, query)

    async def _batch(
        self,
        queries: Sequence[Query],
        run: Callable[[AcceptedRequest], Awaitable[Result]],
        on_done: Callable[[], None],
    ) -> list[Result]:
        """If a query fails, the others are stopped, and the handles that they made are released."""
        results: dict[int, Result] = {}
        waiting = iter(enumerate(queries))

        async def work() -> None:
            for index, query in waiting:
                try:
                    results[index] = await run(await self._accept(query))
                except Exception as error:
                    if len(queries) > 1:
                        error.add_note(f"This was input {index} of the batch.")
                    raise
                on_done()

        at_once = 2 * self._config.max_num_seqs * max(self._config.replicas.values())
        tasks = [asyncio.create_task(work()) for _ in range(min(len(queries), at_once))]
        try:
            await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            for result in results.values():
                if result.disaggregated_params:
                    self.router.decline(result.disaggregated_params)
            raise
        return [results[index] for index in range(len(queries))]


async def _end(running: AsyncExitStack) -> None:
    await running.aclose()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=0.2)  # open requests learn why they end
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
