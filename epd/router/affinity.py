"""What a request would cost each worker, given what the router believes it to have cached."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from epd.params.prompt import BLOCK_SIZE, MediaItem, Prompt
from epd.router.members import Member

DECODE_WORK = 64  # what one running answer counts as; the unit is a token to prefill
_ENCODE_WORK = 10  # for each token of an item


def encode_work(items: Sequence[MediaItem], member: Member) -> int:
    uncached = {item.mm_hash: item for item in items if not member.may_have(item.mm_hash)}
    return _ENCODE_WORK * sum(sum(item.part_tokens) for item in uncached.values())


class Prefix:
    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt

    @cached_property
    def keys(self) -> list[int]:
        """One a full block. A collision costs only a worse choice of worker."""
        prompt = self._prompt
        starts = {item.spans[0].start // BLOCK_SIZE: item.mm_hash for item in prompt.items}
        keys = [hash(prompt.cache_salt)]
        for block in range(len(prompt.token_ids) // BLOCK_SIZE):
            tokens = prompt.token_ids[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
            keys.append(hash((keys[-1], tokens, starts.get(block))))
        return keys[1:]

    def work(self, member: Member) -> int:
        cached = BLOCK_SIZE * sum(1 for _ in takewhile(member.may_have, self.keys))
        own = encode_work(self._prompt.items, member) if "E" in member.role else 0
        return len(self._prompt.token_ids) - cached + own
