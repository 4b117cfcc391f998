"""Which tokens of which sequences run in the next step. No tensors here."""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from epd.engine.cache.blocks import BlockPool
from epd.engine.sequence import Sequence, blocks_for
from epd.protocol.prompt import BLOCK_SIZE

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Chunk:
    """Tokens of a sequence to compute. Its blocks stay held until it ends, even after an abort."""

    sequence: Sequence
    start: int
    length: int
    blocks: list[int]
    samples: bool  # whether it reaches the last token, and so yields a new one
    original: int | None = None  # a block to copy over its last one first, and held by the chunk

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(slots=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """A sequence waits, is admitted with blocks for all its tokens, and runs once `runnable`."""

    def __init__(self, pool: BlockPool, max_sequences: int, max_step_tokens: int) -> None:
        self.pool = pool
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens
        self._waiting: list[Sequence] = []  # both in order of rank
        self._admitted: list[Sequence] = []
        # Chunks whose blocks their sequence holds for them, or a step would cost time for each.
        self._covered: set[Chunk] = set()

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=_RANK)

    def branch(self, sequence: Sequence) -> list[Sequence]:
        """A sequence for each of its choices, itself first. They share what is computed."""
        first, *others = sequence.choices
        sequence.choices = (first,)
        branches = [sequence.branch(choice) for choice in others]
        for branch in branches:
            self.pool.hold(branch.blocks)
            insort(self._admitted, branch, key=_RANK)
        return [sequence, *branches]

    def remove(self, sequence: Sequence) -> None:
        for queue in (self._waiting, self._admitted):
            if sequence in queue:
                queue.remove(sequence)
        self._release(sequence, sequence.blocks)
        sequence.blocks = []
        sequence.runnable = False

    def admit(self) -> list[Sequence]:
        """Give blocks to waiting sequences, in order, and return those that got them."""
        admitted = []
        while self._waiting and len(self._admitted) < self._max_sequences:
            sequence = self._waiting[0]
            hits = self._cached_blocks(sequence)
            fresh = sequence.blocks_wanted - len(hits)
            # A block of headroom for each that may grow, or the newcomer is preempted at once.
            if fresh + self.pool.unheld(hits) + len(self._admitted) > self.pool.available:
                break
            self.pool.hold(hits)
            sequence.blocks = hits + self.pool.allocate(fresh)
            sequence.computed = sequence.cached = len(hits) * BLOCK_SIZE
            insort(self._admitted, self._waiting.pop(0), key=_RANK)
            admitted.append(sequence)
        return admitted

    def must_preempt(self) -> bool:
        """Whether `schedule` would. That frees nothing while the victim has a chunk in flight."""
        return sum(s.runnable and s.lacks_a_block for s in self._admitted) > self.pool.available

    def schedule(self) -> Step:
        """Every decoding sequence gets its token; prompts share what is left of the budget."""
        step = Step()
        for sequence in [s for s in self._admitted if s.runnable and s.lacks_a_block]:
            self._grow(sequence, step.preempted)
        budget = self._max_step_tokens
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in self._admitted:
            if sequence.runnable:
                (prompts if sequence.pending > 1 else decoding).append(sequence)
        for sequence in decoding + prompts:
            if not budget:
                break
            self._adopt_cached_blocks(sequence)
            if length := min(sequence.computable, budget):
                step.chunks.append(self._chunk(sequence, length))
                budget -= length
        return step

    def finish(self, chunk: Chunk, computed: bool = True) -> None:
        """Call this once for every scheduled chunk."""
        if computed and chunk.sequence.runnable:
            self._publish(chunk.sequence, chunk.start, chunk.end)
        if chunk in self._covered:
            self._covered.remove(chunk)
        else:
            self.pool.release(chunk.blocks)
        if chunk.original is not None and chunk.sequence.runnable and not computed:
            chunk.sequence.blocks.insert(-1, chunk.original)  # it may not have been copied yet
            chunk.sequence.borrowed_tail = True
        elif chunk.original is not None:
            self.pool.release([chunk.original])

    def mark_computed(self, sequence: Sequence, tokens: int) -> None:
        self._publish(sequence, sequence.computed, tokens)

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        if first < last:
            for index, key in enumerate(sequence.keys(first, last), first):
                self.pool.publish(sequence.blocks[index], key)
        sequence.computed = max(sequence.computed, end)

    def _chunk(self, sequence: Sequence, length: int) -> Chunk:
        original = None
        if sequence.borrowed_tail:  # `_grow` has put a block of its own behind it
            original, sequence.borrowed_tail = sequence.blocks.pop(-2), False
        blocks = sequence.blocks[: blocks_for(sequence.computed + length)]
        samples = length == sequence.pending
        self._covered.add(
            chunk := Chunk(sequence, sequence.computed, length, blocks, samples, original)
        )
        return chunk

    def _release(self, sequence: Sequence, blocks: list[int]) -> None:
        for chunk in [chunk for chunk in self._covered if chunk.sequence is sequence]:
            self._covered.remove(chunk)
            self.pool.hold(chunk.blocks)
        self.pool.release(blocks)

    def _grow(self, sequence: Sequence, preempted: list[Sequence]) -> None:
        while sequence.runnable and sequence.lacks_a_block:
            if self.pool.available:
                sequence.blocks += self.pool.allocate(1)
            else:
                preempted.append(next(s for s in reversed(self._admitted) if not s.pinned))
                self.remove(preempted[-1])

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        # The last token always runs, since the next one comes from its logits.
        last = (len(sequence.tokens) - 1) // BLOCK_SIZE
        return self.pool.match(sequence.keys(sequence.computed // BLOCK_SIZE, last))

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        """Prompts that arrive together share a prefix that none could find when admitted."""
        if sequence.pending <= BLOCK_SIZE or not (hits := self._cached_blocks(sequence)):
            return
        first = sequence.computed // BLOCK_SIZE
        last = first + len(hits)
        self.pool.hold(hits)
        self._release(sequence, sequence.blocks[first:last])
        sequence.blocks[first:last] = hits
        sequence.cached += last * BLOCK_SIZE - sequence.computed
        sequence.computed = last * BLOCK_SIZE
