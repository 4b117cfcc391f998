"""The keys under which the prefix cache finds a sequence's blocks."""

from array import array
from collections.abc import Sequence
from copy import copy

from blake3 import blake3

from epd.protocol.prompt import BLOCK_SIZE, Prompt, blocks_for


class PrefixKeys:
    """Key number i covers every token up to the end of block i, and the items among them.

    The items count because the placeholders of any two images of one size look the same.
    """

    def __init__(self, prompt: Prompt) -> None:
        self._root = blake3(prompt.cache_salt.encode(errors="surrogatepass")).digest(16)
        if prompt.lora:  # as a key, so that no salt can stand for an adapter
            self._root = blake3(prompt.lora.encode(), key=self._root * 2).digest(16)
        self._keys: list[bytes] = []
        self._items: dict[int, list[str]] = {}  # the hashes of the items in each block
        for item in prompt.items:
            start, end = item.spans[0].start, item.spans[-1].end
            for block in range(start // BLOCK_SIZE, blocks_for(end)):
                self._items.setdefault(block, []).append(item.mm_hash)

    def of(self, tokens: Sequence[int], blocks: int) -> Sequence[bytes]:
        """The keys of at least the first `blocks` blocks, which `tokens` must fill."""
        keys = self._keys
        for block in range(len(keys), blocks):
            digest = blake3(keys[-1] if keys else self._root)
            digest.update(
                array("q", tokens[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]).tobytes()
            )
            for mm_hash in self._items.get(block, ()):
                digest.update(mm_hash.encode())
            keys.append(digest.digest(16))
        return keys

    def fork(self) -> "PrefixKeys":
        other = copy(self)
        other._keys = list(self._keys)
        return other
