"""Make the pixels that an encoder asks for, straight in the memory that it will pull them from."""

import asyncio
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import get_args

from epd.config import Config
from epd.media.deadline import Deadline
from epd.media.items import Item, Items, pixel_bytes
from epd.protocol.handles import Transports
from epd.protocol.messages import NeedPixels, PartLayout, SupplyPixels
from epd.protocol.prompt import Modality
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.progress import ProgressThread
from epd.transfer.transfers import Transfers


class PixelSource:
    def __init__(self, items: Items, config: Config) -> None:
        transfers = Transfers("gateway", config.transport, config.lease_seconds, time.monotonic)
        self._pool = BufferPool(config.pixel_ring_bytes)
        transfers.register(self._pool.region)
        self.agents: Mapping[str, bytes] = transfers.agents
        self.progress = ProgressThread(transfers)
        self._items = items
        # A pool each: a clip holds its thread for long, and no photograph should wait for that.
        count = min(os.cpu_count() or 1, 8)
        self._threads = {kind: ThreadPoolExecutor(count, kind) for kind in get_args(Modality)}

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)
        self.progress.close()

    def release(self, holder: str) -> None:
        with self.progress.transfers() as transfers:
            transfers.release(holder)

    def render(
        self, need: NeedPixels, item: Item, transports: Transports, deadlines: list[Deadline]
    ) -> Future[SupplyPixels]:
        """Its deadline is added to `deadlines` once a thread takes it up."""
        return self._threads[item.modality].submit(self._render, need, item, transports, deadlines)

    def _render(
        self, need: NeedPixels, item: Item, transports: Transports, deadlines: list[Deadline]
    ) -> SupplyPixels:
        deadlines.append(deadline := self._items.deadline())
        parts = [item.plan.recipe.parts[index] for index in need.parts]
        nbytes = pixel_bytes(parts)
        with self.progress.transfers() as transfers:
            buffer = transfers.exports.buffer(nbytes, need.request_id, transports, self._pool)
        self._items.render(item, parts, buffer.data, deadline)
        layouts = tuple(
            PartLayout(i, p.shape, p.keep) for i, p in zip(need.parts, parts, strict=True)
        )
        return SupplyPixels(
            need.request_id, item.mm_hash, layouts, buffer.handle(0, nbytes), self.agents
        )


class PixelSupplier:
    """One attempt's renders."""

    def __init__(self, source: PixelSource, attempt_id: str) -> None:
        self._source = source
        self._holder = attempt_id
        self._renders: list[Future[SupplyPixels]] = []
        self._deadlines: list[Deadline] = []

    def supply(
        self, need: NeedPixels, item: Item, transports: Transports
    ) -> asyncio.Future[SupplyPixels]:
        self._renders = [render for render in self._renders if not render.done()]
        self._renders.append(self._source.render(need, item, transports, self._deadlines))
        return asyncio.wrap_future(self._renders[-1])

    def close(self) -> None:
        """Decoding stops, and what was not pulled is released."""
        for render in self._renders:
            render.cancel()
        for deadline in self._deadlines:
            deadline.cancel()
        for render in self._renders:
            render.add_done_callback(self._release_after_last)

    def _release_after_last(self, _: Future[SupplyPixels]) -> None:
        """Not before: a render that still runs writes into its slot."""
        if all(render.done() for render in self._renders):
            self._source.release(self._holder)
