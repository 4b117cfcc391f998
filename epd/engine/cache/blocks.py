"""Reference counts for a pool's blocks, and the prefix cache that finds blocks by content."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is held, cached (it has a key but no holder), or empty.

    A block that is not held may be allocated and overwritten at any time.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that little memory is ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.available

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} blocks were asked for, and {self.available} are available")
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: list[int]) -> None:
        # The last block is to be evicted first, since it is useless without the blocks before it.
        for block in reversed(blocks):
            if not self._holders[block]:
                raise ValueError(f"block {block} is not held")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a held block that is full, and so will not be written again."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._key_of[block] = key

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known run of `keys`. Hold them before the next allocation."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def unheld(self, blocks: Iterable[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def unshared(self, blocks: Iterable[int]) -> int:
        return sum(self._holders[block] == 1 for block in blocks)

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block
