"""Which tokens of which sequences run in the next step. No tensors here."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from epd.engine.cache.manager import CacheManager, StepBlocks
from epd.engine.request import PENDING_TOKEN, Request, Sequence, Status
from epd.errors import RequestError
from epd.protocol.prompt import BLOCK_SIZE

# The end of a chat prompt, such as an opened thought, is often rewritten in the next turn. So the
# snapshot for that turn is taken this many tokens before the end.
_REWRITTEN_TOKENS = 8


@dataclass(eq=False, slots=True)
class Chunk:
    """Tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    length: int  # with the drafts
    blocks: StepBlocks
    samples: bool  # whether it reaches the sequence's last token, and so yields a new one
    drafts: list[int] = field(default_factory=list)  # guessed tokens at its end, to be verified

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """A sequence waits, is admitted with blocks, and runs whenever its request's status allows."""

    def __init__(
        self,
        cache: CacheManager,
        max_sequences: int,
        max_step_tokens: int,
        max_loras: int | None = None,
    ) -> None:
        self.cache = cache
        self.max_step_tokens = max_step_tokens
        self._max_sequences = max_sequences
        self._max_loras = max_loras
        self._waiting: list[Sequence] = []  # both in order of priority
        self._admitted: list[Sequence] = []

    def check_fits(self, request: Request) -> None:
        """Any request that is accepted must be able to finish with the pools to itself."""
        chunk = request.largest_chunk(self.max_step_tokens)
        if request.longest > (capacity := self.cache.capacity(chunk)):
            raise RequestError(
                f"The request may need {request.longest:,} tokens of KV, and the pool holds "
                f"{capacity:,}. Lower max_tokens."
            )

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=_priority)

    def admit(self) -> list[Sequence]:
        """Give blocks to waiting sequences, in order, and return those that got them."""
        admitted: list[Sequence] = []
        # A sequence that has yet to fork counts once for each of its choices.
        taken = sum(len(sequence.choices) for sequence in self._admitted) if self._waiting else 0
        for sequence in self._waiting:
            if taken and taken + len(sequence.choices) > self._max_sequences:
                break
            pinned = [other for other in self._admitted if other.pinned] if sequence.pinned else []
            if not self.cache.admit(sequence, self.max_step_tokens, taken, pinned):
                break
            taken += len(sequence.choices)
            insort(self._admitted, sequence, key=_priority)
            admitted.append(sequence)
        del self._waiting[: len(admitted)]
        return admitted

    def fork(self, parent: Sequence) -> list[Sequence]:
        """A sequence for each of its choices, itself first. They share what is computed."""
        first, *others = parent.choices
        parent.choices, sequences = (first,), [parent]
        for choice in others:
            child = Sequence(parent.request, (choice,), list(parent.tokens), parent.keys.fork())
            child.computed, child.cached = parent.computed, parent.cached
            child.pinned = parent.pinned
            self.cache.fork(parent, child)
            insort(self._admitted, child, key=_priority)
            sequences.append(child)
        return sequences

    def remove(self, sequence: Sequence) -> None:
        queue, priority = self._admitted if sequence.tables else self._waiting, _priority(sequence)
        first = bisect_left(queue, priority, key=_priority)
        if sequence in (equals := queue[first : bisect_right(queue, priority, key=_priority)]):
            del queue[first + equals.index(sequence)]
        self.cache.free(sequence)

    def must_preempt(self) -> bool:
        """Whether `schedule` would preempt. A victim with a chunk in flight frees no block."""
        lacking = Counter[str]()
        for sequence in self._running():
            lacking.update(self.cache.lacking(sequence, self._furthest(sequence)))
        return any(count > self.cache.pools[name].available for name, count in lacking.items())

    def decoding(self) -> list[Sequence]:
        """The sequences that the next step may verify drafts for. None if it has other work."""
        running = self._running()
        is_pure = all(s.pending == 1 and s.request.status is Status.DECODING for s in running)
        return running if is_pure else []

    def reserve(self, drafts: Mapping[Sequence, int]) -> list[Chunk]:
        """Blocks, where they are free, for a draft model to compute so many drafts a sequence.

        Its work is not kept, so `finish` each chunk with `kept=0`.
        """
        return [
            self._chunk(sequence, end, [])
            for sequence, count in drafts.items()
            if count < self.max_step_tokens
            and self.cache.grow(sequence, end := len(sequence.tokens) + count - 1)
            and self.cache.keep_state(sequence)
        ]

    def schedule(self) -> SchedulerOutput:
        """Every decoding sequence gets its token; prompts share what is left of the budget."""
        output, budget, running = SchedulerOutput(), self.max_step_tokens, self._running()
        for sequence in running:
            while sequence.tables and not self.cache.grow(sequence, self._furthest(sequence)):
                victims = (other for other in reversed(self._admitted) if not other.pinned)
                output.preempted.append(victim := next(victims, sequence))
                self.remove(victim)
        decoding = [s for s in running if s.tables and s.pending == 1][:budget]
        prompts = [s for s in running if s.tables and s.pending > 1]
        budget -= len(decoding)
        for sequence in decoding:
            if self._chunk_end(sequence, 1) > sequence.computed:
                drafts = self._take_drafts(sequence, budget)
                output.chunks.append(self._chunk(sequence, len(sequence.tokens), drafts))
                budget -= len(drafts)
        may_exceed = True
        for sequence in prompts:
            if budget <= 0:
                break
            if sequence.pending > BLOCK_SIZE:
                self.cache.skip_cached(sequence)
            end = self._chunk_end(sequence, budget, may_exceed)
            if end > sequence.computed and self.cache.grow(sequence, end):
                budget, may_exceed = budget - (end - sequence.computed), False
                output.chunks.append(self._chunk(sequence, end, []))
        return output

    def finish(self, chunk: Chunk, kept: int | None = None) -> bool:
        """Call this once for every chunk. With `kept`, all but that many tokens are undone.

        Returns False if they cannot be undone, since the step overwrote a recurrent state.
        """
        sequence, end = chunk.sequence, chunk.end
        is_intact = True
        if kept is not None and kept < chunk.length:
            border = self.cache.earliest_rollback(chunk.blocks, chunk.start, chunk.start + kept)
            is_intact = border is not None
            end = sequence.computed = chunk.start if border is None else border
        self.cache.end_step(sequence, chunk.blocks, chunk.start, end)
        return is_intact

    def _running(self) -> list[Sequence]:
        """A request may have more choices than the limit. The later ones wait for the earlier."""
        running = [s for s in self._admitted[: self._max_sequences] if s.is_running]
        return _within_loras(running, self._max_loras) if self._max_loras else running

    def _furthest(self, sequence: Sequence) -> int:
        """The end of the largest chunk that the sequence could get in this step."""
        return self._chunk_end(sequence, self.max_step_tokens, may_exceed=True)

    def _chunk_end(self, sequence: Sequence, budget: int, may_exceed: bool = False) -> int:
        """With `may_exceed`, a bidirectional image that is larger than the budget runs whole."""
        request, start = sequence.request, sequence.computed
        end = min(len(sequence.tokens), start + budget)
        if request.status is Status.DECODING:
            return end
        ready = len(sequence.tokens) if request.first_missing is None else request.first_missing
        end = min(end, ready)
        if self.cache.takes_snapshots:
            end = _cut_for_snapshots(sequence, end)
        if image := request.image_around(end):
            runs_whole = image.start <= start and may_exceed and image.end <= ready
            end = image.end if runs_whole else image.start
        return max(end, start)

    def _take_drafts(self, sequence: Sequence, budget: int) -> list[int]:
        if not sequence.drafts or sequence.tokens[-1] == PENDING_TOKEN:
            return []  # a rollback could not recompute a token that the host has not read
        drafts, sequence.drafts = sequence.drafts[: min(budget, sequence.tokens_left - 1)], []
        has_room = drafts and self.cache.grow(sequence, len(sequence.tokens) + len(drafts))
        return drafts if has_room and self.cache.keep_state(sequence) else []

    def _chunk(self, sequence: Sequence, end: int, drafts: list[int]) -> Chunk:
        start, samples, end = sequence.computed, end == len(sequence.tokens), end + len(drafts)
        blocks = self.cache.begin_step(sequence, end)
        sequence.computed = end
        return Chunk(sequence, start, end - start, blocks, samples, drafts)


def _priority(sequence: Sequence) -> tuple[int, float]:
    return sequence.request.job.priority


def _within_loras(sequences: list[Sequence], most: int) -> list[Sequence]:
    """Those of the base model and of the first `most` adapters. The others keep their blocks.

    The oldest sequence that can run always does, so no adapter starves, and none holds up the base
    model. A prompt that waits for the encoder claims no slot meanwhile.
    """
    digests = (s.request.job.prompt.lora for s in sequences if not _awaits_encoder(s))
    chosen = {None, *list(dict.fromkeys(filter(None, digests)))[:most]}
    return [sequence for sequence in sequences if sequence.request.job.prompt.lora in chosen]


def _awaits_encoder(sequence: Sequence) -> bool:
    request, missing = sequence.request, sequence.request.first_missing
    if missing is None or request.status is not Status.PREFILLING:
        return False
    image = request.image_around(missing)  # a bidirectional image cannot start without its end
    return sequence.computed >= (image.start if image else missing)


def _cut_for_snapshots(sequence: Sequence, end: int) -> int:
    """End a chunk where a later prompt is likely to part from this one, on a block's border.

    Those places are the end of each item, the end of the prompt, and wherever a chunk ends anyway.
    """
    prompt = sequence.request.job.prompt
    places = [item.spans[-1].end for item in prompt.items]
    places.append(len(prompt.token_ids) - _REWRITTEN_TOKENS)
    if end < len(prompt.token_ids):
        places.append(end)
    borders = (place - place % BLOCK_SIZE for place in places)
    return min((border for border in borders if sequence.computed < border < end), default=end)
