"""How each kind of cache maps a sequence's tokens to blocks. `CacheManager` combines the groups."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from epd.engine.block_table import BlockTable
from epd.layers.caches import CacheGroup, RecurrentState
from epd.protocol.prompt import BLOCK_SIZE, blocks_for

Keys = Sequence[bytes]


class GroupLayout(ABC):
    """The arithmetic of one cache group. It holds no state."""

    keeps_every_token = False
    is_overwritten = False  # whether a token destroys the state before it

    @abstractmethod
    def entries(self, tokens: int) -> range:
        """The entries of a block table that a sequence of `tokens` needs in order to go on."""

    @abstractmethod
    def peak(self, tokens: int, chunk: int) -> int:
        """The most blocks that a sequence of `tokens` holds, if no step computes over `chunk`."""

    @abstractmethod
    def entry_written(self, index: int) -> int:
        """The entry of a block table that the token at `index` writes to."""

    @abstractmethod
    def prefix_keys(self, keys: Keys, known: int, blocks: int) -> Keys:
        """What must be cached for a sequence to skip from its first `known` blocks to `blocks`."""

    @abstractmethod
    def attach(self, table: BlockTable, hits: list[int], blocks: int) -> list[int]:
        """Put the blocks of `prefix_keys` into `table`. Returns the blocks that they replace."""

    @abstractmethod
    def fork(self, table: BlockTable, tokens: int) -> BlockTable:
        """A table for another sequence with the same first `tokens`. It takes no new block."""


class Paged(GroupLayout):
    """KV. With a window, a block is given back once no later token can see any of it."""

    def __init__(self, window: int | None) -> None:
        self._window = window
        self.keeps_every_token = window is None

    def entries(self, tokens: int) -> range:
        first = max(tokens + 1 - self._window, 0) if self._window else 0
        return range(first // BLOCK_SIZE, blocks_for(tokens))

    def peak(self, tokens: int, chunk: int) -> int:
        if not self._window:
            return blocks_for(tokens)
        return min(blocks_for(tokens), blocks_for(self._window + chunk) + 1)

    def entry_written(self, index: int) -> int:
        return index // BLOCK_SIZE

    def prefix_keys(self, keys: Keys, known: int, blocks: int) -> Keys:
        return keys[max(self.entries(blocks * BLOCK_SIZE).start, known) : blocks]

    def attach(self, table: BlockTable, hits: list[int], blocks: int) -> list[int]:
        start = blocks - len(hits)
        first = max(self.entries(blocks * BLOCK_SIZE).start, table.first)
        replaced = table.blocks[table.first : first] + table.blocks[max(start, first) : blocks]
        table.blocks += [0] * (blocks - len(table.blocks))
        table.blocks[start:blocks], table.first = hits, first
        return replaced

    def fork(self, table: BlockTable, tokens: int) -> BlockTable:
        """The parent goes on writing in the last block, behind the tokens that the child copies."""
        full = tokens // BLOCK_SIZE
        tail = table.blocks[full] if tokens % BLOCK_SIZE else None
        return BlockTable(table.blocks[:full], table.first, tail)


class Recurrent(GroupLayout):
    """One block a sequence. The prefix cache holds snapshots of that block, at a few borders."""

    is_overwritten = True

    def entries(self, tokens: int) -> range:
        return range(1)

    def peak(self, tokens: int, chunk: int) -> int:
        return 2  # its own, and a snapshot

    def entry_written(self, index: int) -> int:
        return 0

    def prefix_keys(self, keys: Keys, known: int, blocks: int) -> Keys:
        return keys[blocks - 1 : blocks]

    def attach(self, table: BlockTable, hits: list[int], blocks: int) -> list[int]:
        replaced, table.copy_from = table.copy_from, hits[0]
        return [] if replaced is None else [replaced]

    def fork(self, table: BlockTable, tokens: int) -> BlockTable:
        """The parent's next token would overwrite the state, so the parent too takes a copy."""
        if table.copy_from is None:
            table.copy_from = table.blocks.pop()
        return BlockTable(copy_from=table.copy_from)


def layout_of(group: CacheGroup) -> GroupLayout:
    return Recurrent() if isinstance(group.spec, RecurrentState) else Paged(group.spec.window)
