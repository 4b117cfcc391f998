"""The one resolver: a tensor leaves by NIXL, or else shared memory, or else inline."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from epd.protocol.handles import Extent, Handle, InlineHandle, ShmHandle, Transport, Transports
from epd.transfer.buffer_pool import BufferPool
from epd.transfer.extents import total
from epd.transfer.leases import LeaseTable
from epd.transfer.nixl_agent import NixlAgent
from epd.transfer.region import Bytes, Region
from epd.transfer.shm import Segment, SharedMemory

logger = logging.getLogger(__name__)

SMALL_BYTES = 32 << 10  # these cost less in the message than a pull's round trips do


@dataclass(frozen=True, slots=True)
class Payload:
    """What one handle is to stand for. Leave the memory alone until `on_end` is called."""

    runs: Sequence[tuple[Region, list[Extent]]]
    on_end: Callable[[], None]

    @property
    def nbytes(self) -> int:
        return sum(total(extents) for _, extents in self.runs)


@dataclass(frozen=True, slots=True)
class Buffer:
    """Fill `data`, and then take the handle of an offset and a length in it."""

    data: Bytes
    handle: Callable[[int, int], Handle]


class Exports:
    def __init__(
        self, leases: LeaseTable, agent: NixlAgent | None, shm: SharedMemory | None, forced: bool
    ) -> None:
        """`forced` sends small tensors the same way as large ones."""
        self.fallbacks: Counter[Transport] = Counter()  # by the transport that failed
        self.outbox: BufferPool | None = None  # for the bytes of staged regions
        self._leases = leases
        self._agent = agent
        self._shm = shm
        self._forced = forced
        self._segments: dict[int, Segment] = {}  # by lease key

    def export(
        self, payloads: Sequence[Payload], holder: str, transports: Transports
    ) -> list[Handle]:
        """NIXL leaves the bytes in place until the pull. The others copy them, all together.

        Neither waits for a GPU: it must have finished writing them.
        """
        nbytes = sum(payload.nbytes for payload in payloads)
        if agent := self._nixl_for(nbytes, transports):
            if (pool := self.outbox) and any(
                r.descriptor.staged for p in payloads for r, _ in p.runs
            ):
                # A lease each, since the first pull to finish would end one that they shared.
                return [
                    _fill(self.buffer(p.nbytes, holder, transports, pool), [p])[0] for p in payloads
                ]
            if self._leases.room >= len(payloads):
                grant = partial(self._leases.grant, holder)
                return [agent.handle(payload.runs, grant(payload.on_end)) for payload in payloads]
            self._fall_back("nixl", "its table of leases is full")
        return _fill(self._copy_buffer(nbytes, holder, transports), payloads)

    def buffer(self, nbytes: int, holder: str, transports: Transports, pool: BufferPool) -> Buffer:
        """Memory for bytes that are yet to be made, so that they need no copy."""
        if agent := self._nixl_for(nbytes, transports):
            if self._leases.room and (slot := pool.allocate(nbytes)):
                lease, start = self._leases.grant(holder, partial(pool.free, slot)), slot[0]
                return Buffer(
                    pool.region.data[start : start + nbytes],
                    lambda at, length: agent.handle([(pool.region, [(start + at, length)])], lease),
                )
            self._fall_back("nixl", "its ring of host memory is full")
        return self._copy_buffer(nbytes, holder, transports)

    def pulled(self) -> list[int]:
        """The keys of the leases whose consumer is done."""
        keys = [key for key, segment in self._segments.items() if segment.was_read]
        return keys + (self._agent.notifications() if self._agent else [])

    def _nixl_for(self, nbytes: int, transports: Transports) -> NixlAgent | None:
        return self._agent if transports.nixl and self._worth_a_pull(nbytes) else None

    def _worth_a_pull(self, nbytes: int) -> bool:
        return self._forced or nbytes > SMALL_BYTES

    def _copy_buffer(self, nbytes: int, holder: str, transports: Transports) -> Buffer:
        if self._shm and self._shm.domain == transports.shm_domain and self._worth_a_pull(nbytes):
            try:
                return self._shared_buffer(self._shm, nbytes, holder)
            except OSError as error:
                self._fall_back("shm", str(error))
        data = np.empty(nbytes, np.uint8)
        return Buffer(data, lambda at, length: InlineHandle(data[at : at + length].tobytes()))

    def _shared_buffer(self, shm: SharedMemory, nbytes: int, holder: str) -> Buffer:
        if not self._leases.room:
            raise OSError("its table of leases is full")
        segment = shm.create(nbytes)
        lease = self._leases.grant(holder, lambda: self._segments.pop(lease.key).close())
        self._segments[lease.key] = segment
        return Buffer(segment.data, partial(ShmHandle, shm.domain, segment.path.name, nbytes))

    def _fall_back(self, transport: Transport, cause: str) -> None:
        if not self.fallbacks[transport]:
            logger.warning("An export by %s falls to the next transport: %s.", transport, cause)
        self.fallbacks[transport] += 1


def _fill(buffer: Buffer, payloads: Sequence[Payload]) -> list[Handle]:
    handles, at = [], 0
    for payload in payloads:
        for region, extents in payload.runs:
            region.copy_out(extents, buffer.data[at : at + total(extents)])
            at += total(extents)
        handles.append(buffer.handle(at - payload.nbytes, payload.nbytes))
        payload.on_end()
    return handles
