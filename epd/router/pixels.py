"""Decode and resize the pixels that an encoder asks for, into the buffer that it will pull."""

import asyncio
import os
import threading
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
        # Images and videos have separate pools, so that no image waits behind a long video.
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
        """When a thread starts the render, its deadline is appended to `deadlines`."""
        return self._threads[item.modality].submit(self._render, need, item, transports, deadlines)

    def _render(
        self, need: NeedPixels, item: Item, transports: Transports, deadlines: list[Deadline]
    ) -> SupplyPixels:
        deadlines.append(deadline := self._items.deadline())
        parts = [item.plan.recipe.parts[index] for index in need.parts]
        nbytes = pixel_bytes(parts)
        with self.progress.transfers() as transfers:
            buffer = transfers.exports.buffer(
                nbytes, need.request_id, transports, self._pool, self.progress.unlocked
            )
        self._items.render(item, parts, buffer.data, deadline)
        layouts = tuple(
            PartLayout(i, p.shape, p.keep) for i, p in zip(need.parts, parts, strict=True)
        )
        return SupplyPixels(
            need.request_id, item.mm_hash, layouts, buffer.handle(0, nbytes), self.agents
        )


class PixelSupplier:
    """Renders the pixels of one attempt, and releases them at its end."""

    def __init__(self, source: PixelSource, attempt_id: str) -> None:
        self._source = source
        self._holder = attempt_id
        self._renders: set[Future[SupplyPixels]] = set()  # unfinished; render threads remove them
        self._closed = self._holding = False
        self._lock = threading.Lock()
        self._deadlines: list[Deadline] = []

    def supply(
        self, need: NeedPixels, item: Item, transports: Transports
    ) -> asyncio.Future[SupplyPixels]:
        render = self._source.render(need, item, transports, self._deadlines)
        with self._lock:
            self._renders.add(render)
            self._holding = True
        render.add_done_callback(self._on_done)
        return asyncio.wrap_future(render)

    def close(self) -> None:
        """Stop decoding, and release the pixels that were not pulled."""
        with self._lock:
            self._closed, renders = True, list(self._renders)
        for render in renders:
            render.cancel()
        for deadline in self._deadlines:
            deadline.cancel()
        self._release_if_idle()

    def _on_done(self, render: Future[SupplyPixels]) -> None:
        with self._lock:
            self._renders.discard(render)
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        """A render that still runs writes into its buffer, so the release waits for the last."""
        with self._lock:
            if not self._closed or self._renders or not self._holding:
                return
            self._holding = False
        self._source.release(self._holder)
