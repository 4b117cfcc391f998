"""READs between processes, through NIXL. Use an agent from one thread at a time."""

import os
import struct
import sys
import uuid
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from epd.errors import LeaseExpired, TransferFailed
from epd.protocol.handles import Extent, Memory, NixlHandle
from epd.transfer.extents import locate, pair
from epd.transfer.leases import Lease, LeaseTable
from epd.transfer.region import MemoryDescriptor, Region

_KEY_BYTES = 8
_SCRATCH = struct.Struct("<QQ?B")  # address, length, whether on a GPU, and which; before NIXL's own

_Side = tuple[list[tuple[int, int, int]], str]  # address, length and device of each run; memory


def _import_nixl() -> Any:
    """Beside a CPU build of torch, NIXL would import all of it to ask for its CUDA version.

    That costs the gateway a second and 200 MB, so the question is made to fail.
    """
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    modules: dict[str, Any] = sys.modules
    if hidden := not modules.keys() & {"torch", "nixl"}:
        modules["torch.version"] = None
    try:
        import nixl
    finally:
        if hidden:
            del modules["torch.version"]
    return nixl


class NixlAgent:
    def __init__(self, worker: str, leases: LeaseTable) -> None:
        """Raises ImportError where NIXL is not installed."""
        nixl = _import_nixl()
        self.name = f"{worker}-{uuid.uuid4().hex[:12]}"  # a restarted worker is another peer
        # The progress thread would burn a core while idle. The owner calls `notifications` instead.
        config = nixl.nixl_agent_config(
            enable_prog_thread=False, sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        )
        self._agent = nixl.nixl_agent(self.name, config)
        self._leases = leases
        self._peers: dict[str, MemoryDescriptor] = {}  # with their scratch memory
        self.scratch = MemoryDescriptor(
            0, 0, 1
        )  # registered memory that peers may read at any time
        self._landing = np.zeros(len(leases.keys), np.int64)  # where peers' keys are read to
        self._free_landings = list(range(len(self._landing)))
        self._registered: dict[Memory, list[tuple[int, int, int, str]]] = {"DRAM": [], "VRAM": []}
        for table in (leases.keys, self._landing):
            self.register(MemoryDescriptor(table.ctypes.data, table.nbytes, 1))

    def register(self, descriptor: MemoryDescriptor) -> None:
        """Do this before `metadata`: a peer can read only what that lists."""
        memory = (descriptor.address, descriptor.nbytes, descriptor.device_index, "")
        self._agent.register_memory([memory], descriptor.memory)
        self._registered[descriptor.memory].append(memory)

    def metadata(self) -> bytes:
        agent, descriptor = self._agent, self.scratch
        on_gpu = descriptor.memory == "VRAM"
        head = _SCRATCH.pack(descriptor.address, descriptor.nbytes, on_gpu, descriptor.device_index)
        if self._registered["VRAM"]:
            return head + bytes(agent.get_agent_metadata())
        # A refused registration leaves an empty list in the whole, and then no peer can load it.
        host = agent.get_reg_descs(self._registered["DRAM"], "DRAM")
        return head + bytes(agent.get_partial_agent_metadata(host, inc_conn_info=True))

    def connect(self, name: str, metadata: bytes) -> None:
        if name == self.name or name in self._peers:
            return
        try:
            address, nbytes, on_gpu, index = _SCRATCH.unpack_from(metadata)
            self._agent.add_remote_agent(metadata[_SCRATCH.size :])
            self._agent.make_connection(name)
        except Exception as error:  # NIXL's errors share no base of their own
            raise TransferFailed(f"Could not connect to {name}: {error}") from error
        self._peers[name] = MemoryDescriptor(
            address, nbytes, 1, "VRAM" if on_gpu else "DRAM", index
        )

    def scratch_of(self, peer: str) -> MemoryDescriptor | None:
        descriptor = self._peers.get(peer)
        return descriptor if descriptor and descriptor.nbytes else None

    def read_scratch(self, peer: str, target: MemoryDescriptor, nbytes: int) -> Iterator[None]:
        if (source := self.scratch_of(peer)) is None:
            raise TransferFailed(f"{peer} is no longer connected.")
        sides = [([(p.address, nbytes, p.device_index)], p.memory) for p in (target, source)]
        return self._read(peer, sides[0], sides[1])

    def disconnect(self, name: str) -> None:
        """No read from it may be in flight."""
        self._peers.pop(name, None)
        with suppress(Exception):  # NIXL may have forgotten it already
            self._agent.remove_remote_agent(name)

    def handle(self, runs: Iterable[tuple[Region, list[Extent]]], lease: Lease) -> NixlHandle:
        pieces = tuple(region.piece(extents, self.name) for region, extents in runs)
        return NixlHandle(self.name, pieces, self._leases.address(lease.slot), lease.key)

    def notifications(self) -> list[int]:
        """The keys of leases that were pulled. This call also lets peers' READs make progress."""
        messages = self._agent.get_new_notifs().values()
        return [int.from_bytes(message, "little") for batch in messages for message in batch]

    def read(
        self,
        handle: NixlHandle,
        wanted: list[Extent],
        descriptor: MemoryDescriptor,
        targets: list[Extent],
    ) -> Iterator[None]:
        """Read `wanted` of the payload into `targets`. Yields while it must wait."""
        payload = [extent for piece in handle.pieces for extent in piece.extents]
        pieces = [number for number, piece in enumerate(handle.pieces) for _ in piece.extents]
        copies = defaultdict(list)
        for index, *copy in locate(payload, pair(wanted, targets)):
            copies[pieces[index]].append(copy)
        for number, runs in copies.items():
            piece = handle.pieces[number]
            local = [(descriptor.address + at, n, descriptor.device_index) for _, at, n in runs]
            remote = [(at, n, piece.device_index) for at, _, n in runs]
            yield from self._read(piece.agent, (local, descriptor.memory), (remote, piece.memory))

    def finish(self, handle: NixlHandle) -> Iterator[None]:
        """After every read of the payload: check that it was good, and let the owner go on."""
        # On one host a READ needs nothing from the owner, so it also succeeds on memory that was
        # reused meanwhile. A key that is still there proves that it was not.
        if (yield from self._read_key(handle)) != handle.key:
            raise LeaseExpired(
                f"A handle of {handle.owner} had expired, or was used or released before."
            )

    def _read_key(self, handle: NixlHandle) -> Generator[None, None, int]:
        while not self._free_landings:
            yield
        slot = self._free_landings.pop()
        self._landing[slot] = 0
        local = [(self._landing.ctypes.data + slot * _KEY_BYTES, _KEY_BYTES, 0)]
        remote = [(handle.key_address, _KEY_BYTES, 0)]
        done = handle.key.to_bytes(_KEY_BYTES, "little")
        try:
            yield from self._read(handle.owner, (local, "DRAM"), (remote, "DRAM"), done)
            return int(self._landing[slot])
        finally:
            self._free_landings.append(slot)

    def _read(self, owner: str, local: _Side, remote: _Side, notify: bytes = b"") -> Iterator[None]:
        agent, transfer = self._agent, None
        try:
            sides = [agent.get_xfer_descs(*side) for side in (local, remote)]
            transfer = agent.initialize_xfer("READ", *sides, owner, notify)
            state = agent.transfer(transfer)
            while state == "PROC":
                yield
                state = agent.check_xfer_state(transfer)
        except Exception as error:
            self._peers.pop(owner, None)  # NIXL forgets one that failed; the next pull reconnects
            raise TransferFailed(f"A read from {owner} failed: {error}") from error
        finally:
            if transfer is not None:
                with suppress(Exception):
                    transfer.release()
        if state != "DONE":
            raise TransferFailed(f"A read from {owner} failed.")
