"""Keep so much work in flight that no stage waits, and no more than that."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from epd.batch.client import Client
from epd.batch.entries import Entry, Outcome
from epd.batch.output import Output

_LEAST_ENTRIES = 2  # however large: one is read and resized while the other is encoded
_SKIPPED_AT_ONCE = 1000


@dataclass(frozen=True, slots=True)
class Window:
    entries: int
    nbytes: int = 256 << 20


async def answer_all(
    entries: Iterator[Entry | None], client: Client, output: Output, window: Window
) -> None:
    """Rows are written as answers come. An entry is read only when there is room for it."""
    flying: dict[asyncio.Task[None], int] = {}

    async def answer(entry: Entry) -> None:
        work = entry.work
        output.write(entry, work if isinstance(work, Outcome) else await client.answer(work))

    def is_full() -> bool:
        heavy = len(flying) >= _LEAST_ENTRIES and sum(flying.values()) >= window.nbytes
        return heavy or len(flying) >= window.entries

    async def land() -> None:
        for task in (await asyncio.wait(flying, return_when=asyncio.FIRST_COMPLETED))[0]:
            del flying[task]
            task.result()

    try:
        while (found := await asyncio.to_thread(_next_entries, entries)) is not None:
            flying |= {asyncio.create_task(answer(entry)): entry.nbytes for entry in found}
            while is_full():
                await land()
        while flying:
            await land()
    finally:
        for task in flying:
            task.cancel()
        await asyncio.gather(*flying, return_exceptions=True)
        await client.aclose()


def _next_entries(entries: Iterator[Entry | None]) -> list[Entry] | None:
    """One, or none after many that are done, since Ctrl-C waits for this. None is the end."""
    for skipped, entry in enumerate(entries):
        if entry or skipped == _SKIPPED_AT_ONCE:
            return [entry] if entry else []
    return None
