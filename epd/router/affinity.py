"""Cache-aware routing: what a request would cost each worker, given what the worker has cached."""

import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, takewhile

from epd.protocol.prompt import BLOCK_SIZE, PartKey, Prompt, parts_of
from epd.router.replicas import Replica

# Work is estimated in prompt tokens to prefill.
DECODE_WORK = 64  # for each running sequence
_ENCODE_WORK = 10  # for each token of an item

Parts = Mapping[PartKey, int]  # each part's number of tokens


def encode_work(parts: Parts, replica: Replica) -> int:
    return _ENCODE_WORK * sum(n for key, n in parts.items() if not replica.may_have(key))


def assign_parts(parts: Parts, encoders: Sequence[Replica]) -> dict[Replica, Parts]:
    """A part goes to the encoder that has it. The rest are divided to even out the backlogs.

    Each encoder gets consecutive parts, so that few images are decoded for more than one encoder.
    """
    owners = {key: e for e in encoders for key in parts if e.may_have(key)}
    new = {key: _ENCODE_WORK * n for key, n in parts.items() if key not in owners}
    backlogs, quotas = {e: e.backlog for e in encoders}, Counter[Replica]()
    for work in new.values():
        quotas[min(encoders, key=lambda e: (backlogs[e] + quotas[e], e.last_chosen))] += work
    takers, ends = list(quotas), list(accumulate(quotas.values()))
    for (key, work), end in zip(new.items(), accumulate(new.values()), strict=True):
        owners[key] = takers[bisect_left(ends, end - work / 2)]
    shares: dict[Replica, dict[PartKey, int]] = {}
    for key, tokens in parts.items():
        shares.setdefault(owners[key], {})[key] = tokens
    return dict(shares)


class Prefix:
    """A prompt's block hashes, from which the router estimates a worker's prefix cache hits."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt

    @cached_property
    def keys(self) -> list[int]:
        """One hash for each full block. A collision costs only a worse choice of worker."""
        return self._keys_of(self._prompt.token_ids, [])

    def answer_keys(self, answer: Sequence[int]) -> list[int]:
        """The hashes of the blocks that an answer fills. Its last token has no KV."""
        own = len(self.keys) * BLOCK_SIZE
        return self._keys_of((*self._prompt.token_ids[own:], *answer[:-1]), self.keys)

    def cached_blocks(self, replica: Replica) -> int:
        return sum(1 for _ in takewhile(replica.may_have, self.keys))

    def furthest_answer(
        self, decoders: Sequence[Replica], beyond: int
    ) -> tuple[Replica, int] | None:
        """The decoder whose answer reaches furthest into the prompt, and up to which block."""
        usable = (len(self._prompt.token_ids) - 1) // BLOCK_SIZE  # the last token always runs
        for blocks in range(usable, beyond, -1):
            for decoder in decoders:
                if decoder.may_have(self.keys[blocks - 1]):
                    return decoder, blocks
        return None

    def work(self, replica: Replica) -> int:
        cached = BLOCK_SIZE * self.cached_blocks(replica)
        own = encode_work(parts_of(self._prompt.items), replica) if "E" in replica.role else 0
        return len(self._prompt.token_ids) - cached + own

    def _keys_of(self, tokens: tuple[int, ...], earlier: Sequence[int]) -> list[int]:
        """For the full blocks of `tokens`, which follow the blocks that have the `earlier` keys."""
        prompt = self._prompt
        starts = {i.spans[0].start // BLOCK_SIZE: _number(i.mm_hash) for i in prompt.items}
        keys = [earlier[-1] if earlier else _number((prompt.cache_salt, prompt.lora))]
        for block in range(len(tokens) // BLOCK_SIZE):
            own = tokens[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
            keys.append(hash((keys[-1], own, starts.get(len(earlier) + block, 0))))
        return keys[1:]


def _number(value: object) -> int:
    """Gateways share their keys, and Python hashes only numbers alike in every process."""
    return zlib.crc32(ascii(value).encode())
