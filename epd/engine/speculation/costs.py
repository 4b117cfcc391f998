"""What drafts cost and gain at one load, from the times of this worker's own steps.

Costs are shares of a *plain* step, which has no drafts. Each is measured right after such a step,
so neither a longer context nor a machine that slows down passes for the cost of a draft.
"""

from collections import deque
from collections.abc import Collection
from statistics import median

_UNTIMED_ROW = 0.15  # what a draft is taken to cost until steps have been timed
_LOWEST_CHANCE = 0.06  # however cheap a row seems
_TRIAL_CHANCE = 0.5  # however dear a row seems, in a step that is to time it again
_MARGIN = 1.15  # on what a row costs, for the work around a step that is not timed
_DISCOUNT, _MOST_OTHERS = 0.13, 3  # on a draft's gain, for each other sequence of its step
_SAMPLES = 15
_DEAREST = 1.0  # of a sample: what costs a whole step never pays, so more would only be noise
_PAIRED_STEPS = 2  # after a plain step, which are compared with it
_PLAIN_EVERY = 32  # steps, at least
_SEARCH_EVERY = 4  # steps, while none has drafts
_TRIAL_SHARE = 0.007  # of the time, for timing work that seems not to pay
_DECAY = 0.95  # of the running totals, at each step


class _Cost:
    """The median of the latest measurements of one kind of work."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self.measured = 0  # how often
        self.idle_steps = 0  # since the work was last done
        self._samples = deque([guess], _SAMPLES)

    @property
    def is_rough(self) -> bool:
        """Whether the last step did this work on the word of only a few measurements."""
        return not self.idle_steps and len(self._samples) < _SAMPLES // 2

    def add(self, sample: float) -> None:
        if self.idle_steps > _PLAIN_EVERY:  # the old samples may be from a disturbed time
            self._samples = deque([self.value], _SAMPLES)
        self._samples.append(min(sample, _DEAREST))
        self.value = max(median(self._samples), 0)
        self.measured += 1


class StepCosts:
    """For one number of sequences and of threads."""

    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._plain = deque[float](maxlen=3)  # seconds of the latest plain steps
        self._since_plain = _PLAIN_EVERY
        # A sequence's first draft often hides in the wait for memory, but must save its state.
        self._first, self._further = _Cost(_UNTIMED_ROW), _Cost(_UNTIMED_ROW)
        self._pass = _Cost(0.5)  # of the draft model, for one token per sequence
        self._pass_seconds = self._passes = 0.0  # before this step
        self._spent, self._tokens = 1.0, float(sequences)

    @property
    def wants_plain_step(self) -> bool:
        is_rough = self._first.is_rough or self._further.is_rough or self._pass.is_rough
        return self._since_plain >= (_PAIRED_STEPS if is_rough else _PLAIN_EVERY)

    @property
    def is_resting(self) -> bool:
        """While no drafts pay, most steps skip the search for them, which takes 1% of a step."""
        idle = self._first.idle_steps
        return idle > _PLAIN_EVERY and idle % _SEARCH_EVERY > 0

    @property
    def wants_trial_pass(self) -> bool:
        """Whether the draft model should run once, even if that seems not to pay."""
        cost = self._pass.value + self._sequences * self._first.value
        is_due = self._pass.measured < 2 or self._pass.idle_steps * _TRIAL_SHARE > cost
        return is_due and self._since_plain < _PAIRED_STEPS

    def least_chance(self, drafts: int) -> float:
        """The chance of acceptance at which a sequence with `drafts` drafts gains by one more."""
        row = self._further if drafts else self._first
        chance = max(_MARGIN * max(row.value, self._first.value) / self._token, _LOWEST_CHANCE)
        is_due = row.idle_steps * _TRIAL_SHARE > self._sequences * row.value
        return min(chance, _TRIAL_CHANCE) if is_due else chance

    def pass_pays(self, gain: float) -> bool:
        """`gain` is the tokens that a pass would add, beyond those that pay for their rows."""
        return gain * self._token > self._pass.value

    def count_pass(self, seconds: float, tokens_per_sequence: float) -> None:
        self._pass_seconds += seconds
        self._passes += tokens_per_sequence

    def count_step(self, seconds: float, drafts: Collection[int], tokens: int) -> None:
        """A step verified so many `drafts` for each sequence, and yielded `tokens` tokens."""
        first = sum(map(bool, drafts))
        further = sum(drafts) - first
        if self._since_plain < _PAIRED_STEPS:
            self._measure(seconds, first, further)
        spent = 1.0
        done = {self._first: first, self._further: further, self._pass: self._passes}
        for cost, count in done.items():
            spent += cost.value * count
            cost.idle_steps = 0 if count else cost.idle_steps + 1
        self._pass_seconds = self._passes = 0.0
        self._spent = self._spent * _DECAY + spent
        self._tokens = self._tokens * _DECAY + tokens
        if first:
            self._since_plain += 1
            return
        if self._since_plain > _PAIRED_STEPS:
            self._plain.clear()
        self._plain.append(seconds)
        self._since_plain = 0

    @property
    def _token(self) -> float:
        """What an accepted draft saves: what a token has lately cost, or in a batch less.

        A draft slows the step for every sequence and helps only its own. The batch also ends
        unevenly then, with steps of few sequences.
        """
        others = min(self._sequences - 1, _MOST_OTHERS)
        return self._spent / self._tokens / (1 + _DISCOUNT * others)

    def _measure(self, seconds: float, first: int, further: int) -> None:
        plain = median(self._plain)
        extra = seconds / plain - 1
        if further:
            self._further.add((extra - first * self._first.value) / further)
        elif first:
            self._first.add(extra / first)
        if self._passes:
            self._pass.add(self._pass_seconds / self._passes / plain)
