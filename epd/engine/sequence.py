"""One answer's tokens and blocks on one worker."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from epd.engine.sampling.grammar import GrammarMatcher
from epd.protocol.prompt import BLOCK_SIZE, Prompt
from epd.protocol.sampling import Sampling

AWAITED = -1  # stands last in `tokens` for one that is still on the device


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(eq=False, slots=True)
class Sequence:
    id: str  # its request's
    prompt: Prompt
    sampling: Sampling
    rank: tuple[int, float]  # priority and arrival: the lowest go first, and are preempted last
    tokens: list[int]  # the prompt's, then the output
    choices: tuple[int, ...] = (0,)  # several until the first token, where they part
    pinned: bool = False  # it could not resume, so it takes all its blocks at the start
    position_ids: NDArray[np.int64] | None = None  # with MRoPE, the prompt's: [token, 3]
    position_delta: int = 0
    blocks: list[int] = field(default_factory=list)
    borrowed_tail: bool = False  # its last block is another choice's, to copy before writing
    computed: int = 0  # leading tokens whose KV is in `blocks`, or will be before the next step
    cached: int = 0  # of those, the ones that came from the prefix cache
    runnable: bool = False  # false while it waits for tensors from another stage
    horizon: int | None = None  # the first token whose embedding has not come yet
    media_rows: dict[int, int] = field(default_factory=dict)  # placeholder index: embedding row
    guide: GrammarMatcher | None = None
    _keys: list[bytes] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.token_ids)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def computable(self) -> int:
        """Of the pending tokens."""
        return self.pending if self.horizon is None else max(self.horizon - self.computed, 0)

    @property
    def lacks_a_block(self) -> bool:
        """For its next step."""
        return len(self.blocks) < blocks_for(len(self.tokens)) + self.borrowed_tail

    @property
    def blocks_wanted(self) -> int:
        """On admission."""
        now = blocks_for(len(self.tokens))
        if not self.pinned:
            return now
        longest = blocks_for(len(self.prompt.token_ids) + self.sampling.max_tokens - 1)
        return max(now, longest)

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        """[token, 3]. Beyond the prompt's own ids, all axes are the index plus the delta."""
        positions = np.arange(start, end)[:, None].repeat(3, axis=1) + self.position_delta
        if self.position_ids is not None:
            known = self.position_ids[start:end]
            positions[: len(known)] = known
        return positions

    def branch(self, choice: int) -> "Sequence":
        """Another choice, on the same blocks. The caller holds them for it."""
        return replace(
            self,
            choices=(choice,),
            pinned=False,
            tokens=list(self.tokens),
            blocks=self.blocks[: blocks_for(self.computed)],
            borrowed_tail=self.computed % BLOCK_SIZE > 0,
            guide=self.guide.copy() if self.guide else None,
            _keys=list(self._keys),
        )

    def keys(self, first: int, last: int) -> list[bytes]:
        """The prefix-cache keys of full blocks `first` up to `last`.

        A key covers every token so far, and the items under them: placeholders alone look the
        same for any two images of one size.
        """
        while len(self._keys) < last:
            start = len(self._keys) * BLOCK_SIZE
            digest = blake3(self._keys[-1] if self._keys else self._root())
            digest.update(array("q", self.tokens[start : start + BLOCK_SIZE]).tobytes())
            for item in self.prompt.items:
                if item.spans[0].start < start + BLOCK_SIZE and start < item.spans[-1].end:
                    digest.update(item.mm_hash.encode())
            self._keys.append(digest.digest(16))
        return self._keys[first:last]

    def _root(self) -> bytes:
        return blake3(self.prompt.cache_salt.encode(errors="surrogatepass")).digest(16)
