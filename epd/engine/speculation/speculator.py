"""Decide which drafts the next step verifies: as many as are likely to save more than they cost."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from epd.config_speculation import SpeculativeConfig
from epd.engine.batch import StepResults, accepted
from epd.engine.request import PENDING_TOKEN, Sequence
from epd.engine.runner import Runner
from epd.engine.sampling.state import SamplingState
from epd.engine.scheduler import Chunk
from epd.engine.speculation.costs import StepCosts
from epd.engine.speculation.draft_model import Branch, DraftModel, Drawn
from epd.engine.speculation.prompt_lookup import PromptLookup
from epd.engine.speculation.rates import Rate
from epd.engine.speculation.rewind import rewind
from epd.errors import RequestError

_GUESS_CHANCE = 0.35  # for a guess to be worth a row of the draft model's pass
_UNTIMED_CHANCE = 0.3  # for a guess to be worth a row on a GPU
_BINS = 8  # of the draft model's confidence
_HIT_RATE_TO_WAIT = 0.3
# A step's tokens reach the client together. While other workers have some of the cores, a step
# takes longer, and one with more drafts than this would be a stream's longest pause.
_DRAFTS_ON_SHARED_CORES = 3

_Bin = tuple[bool, int]  # whether the request samples, and the draft model's confidence


@dataclass(slots=True)
class _Drafting:
    """What is kept for one sequence."""

    state: SamplingState
    lookup: PromptLookup
    rate: Rate  # at which the draft model's tokens are accepted
    # For the next step:
    most: int = 0
    forced: int = 0  # tokens that the grammar forces after the one that this step yields
    bins: list[_Bin] = field(default_factory=list)  # of the first drafts, the draft model's
    chance: float = 1.0  # that all of those are accepted


class Speculator:
    """Drafts are what a grammar forces, then guesses from n-grams, or else the draft model's."""

    def __init__(
        self,
        config: SpeculativeConfig,
        runner: Runner,
        max_sequences: int,
        max_rows: int,
        model: DraftModel | None = None,
        clock: Callable[[], float] | None = time.monotonic,
    ) -> None:
        """Only steps of up to `max_sequences` get drafts, which fill them up to `max_rows`.

        `clock` is None on a GPU, whose steps overlap and so cannot be timed one by one.
        """
        self._config = config
        self._runner = runner
        self._max_sequences = max_sequences
        self._max_rows = max_rows
        self.model = model
        self._clock = clock
        self._costs: dict[tuple[int, int], StepCosts] = {}  # by sequences and threads
        self._most_threads = 1  # that any step has had
        self._sequences = WeakKeyDictionary[Sequence, _Drafting]()
        self._rate = Rate(0.85, weight=16, steps=1000)  # of the draft model, over all sequences
        self._bin_rates = {
            (samples, level): Rate(0.6 + 0.4 * level / _BINS, weight=5, steps=100)
            for samples in (False, True)
            for level in range(_BINS)
        }

    def propose(self, states: Mapping[Sequence, SamplingState]) -> dict[Sequence, int]:
        """Give a step's decoding sequences the drafts that need no model.

        Returns the sequences for which `improve` should run, each with the most drafts it may get.
        """
        if not 0 < len(states) <= self._max_sequences:
            return {}
        costs = self._costs_of(len(states))
        if costs.is_resting and not any(s.request.job.sampling.grammar for s in states):
            return {}
        most = min(self._config.num_speculative_tokens, self._max_rows // len(states) - 1)
        self._most_threads = max(self._most_threads, threads := torch.get_num_threads())
        if self._clock and threads < self._most_threads:
            most = min(most, _DRAFTS_ON_SHARED_CORES)
        if self._clock and costs.wants_plain_step:
            most = 0
        wanted, gain = {}, 0.0
        for sequence, state in states.items():
            if not (own := self._sequences.get(sequence)):
                rate = Rate(self._rate, weight=12, steps=100)
                own = self._sequences[sequence] = _Drafting(state, PromptLookup(self._config), rate)
            is_pending = sequence.tokens[-1] == PENDING_TOKEN
            own.lookup.read(sequence.tokens, len(sequence.tokens) - is_pending)
            own.most = 0 if is_pending else min(most, sequence.tokens_left - 1)
            own.chance, own.bins, sequence.drafts = 1.0, [], []
            own_gain = self._add_guesses(sequence, costs)
            if own_gain is None or not (self.model and self.model.is_ready(sequence)):
                continue
            if own_gain > 0 or costs.wants_trial_pass:
                wanted[sequence], gain = own.most, gain + own_gain
        return wanted if costs.wants_trial_pass or costs.pass_pays(gain) else {}

    def improve(self, rooms: Collection[Chunk], sequences: int) -> None:
        """Replace the drafts by the draft model's, pass by pass, while a pass is likely to pay."""
        if not (self.model and self._clock):
            return
        costs = self._costs_of(sequences)
        branches = [Branch(room, self._sequences[room.sequence].state) for room in rooms]
        while branches:
            start = self._clock()
            for branch in branches if self.model.checks_guesses else ():
                own = self._sequences[branch.room.sequence]
                room = own.most - len(branch.drawn) - 1
                found = own.lookup.guess(branch.drawn, room, _GUESS_CHANCE)
                branch.guesses = [guess.token for guess in found]
            drawn = self.model.extend(branches)
            costs.count_pass(self._clock() - start, max(sum(map(len, drawn)) / len(drawn), 1))
            gains = {}
            for branch, new in zip(branches, drawn, strict=True):
                if self._add_drawn(branch.room.sequence, new, costs):
                    gains[branch] = self._add_guesses(branch.room.sequence, costs) or 0.0
            branches = [branch for branch, gain in gains.items() if gain > 0]
            if not costs.pass_pays(sum(gains[branch] for branch in branches)):
                return

    def review(self, chunks: Collection[Chunk], results: StepResults) -> None:
        """Right after a step of decoding sequences, use what its recorder has kept of it."""
        if not (recorder := self._runner.decoder.recorder) or (hidden := recorder.hidden) is None:
            return
        kept = dict.fromkeys(chunks, 0)
        for chunk in chunks:
            if not isinstance(draws := results[chunk.sequence], RequestError):
                kept[chunk] = len(accepted(draws, chunk.drafts))
        rewind(self._runner, recorder, kept)
        if self.model and len(chunks) <= self._max_sequences:
            self.model.observe(kept, hidden)
        recorder.clear()

    def count(self, chunks: Collection[Chunk], seconds: float) -> None:
        """Learn from a step of decoding sequences, once they have their new tokens."""
        if len(chunks) > self._max_sequences:
            return
        tokens = all_hits = all_judged = 0
        for chunk in chunks:
            right = max(len(chunk.sequence.tokens) - chunk.start - 2, 0)
            tokens += right + 1
            if own := self._sequences.get(chunk.sequence):
                judged, own.bins = own.bins[: min(right + 1, len(chunk.drafts))], []
                for index, bin_ in enumerate(judged):
                    self._bin_rates[bin_].count_step(index < right, 1)
                own.rate.count_step(hits := min(right, len(judged)), len(judged))
                all_hits, all_judged = all_hits + hits, all_judged + len(judged)
        self._rate.count_step(all_hits, all_judged)
        if self._clock:
            drafts = [len(chunk.drafts) for chunk in chunks]
            self._costs_of(len(chunks)).count_step(seconds, drafts, tokens)

    def is_worth_waiting(self, sequences: Collection[Sequence]) -> bool:
        """Whether drafts gain more than a GPU loses by idling while the host reads tokens."""
        if len(sequences) > self._max_sequences:
            return False
        known = filter(None, map(self._sequences.get, sequences))
        gain = sum(max(own.lookup.hit_rate, own.forced) for own in known)
        return gain > _HIT_RATE_TO_WAIT * len(sequences)

    def _costs_of(self, sequences: int) -> StepCosts:
        if (load := (sequences, torch.get_num_threads())) not in self._costs:
            self._costs[load] = StepCosts(sequences)
        return self._costs[load]

    def _least_chance(self, sequence: Sequence, costs: StepCosts) -> float:
        """For one more draft of the sequence to be worth its row."""
        return costs.least_chance(len(sequence.drafts)) if self._clock else _UNTIMED_CHANCE

    def _add_guesses(self, sequence: Sequence, costs: StepCosts) -> float | None:
        """Append the tokens that the grammar forces, and then guesses from n-grams.

        Returns the tokens that a pass of the draft model would gain in their place, beyond what
        its row costs. None if the pass could not do better.
        """
        own, drafts = self._sequences[sequence], sequence.drafts
        is_pending = sequence.tokens[-1] == PENDING_TOKEN
        new = sequence.tokens[own.state.known : len(sequence.tokens) - is_pending]
        forced = own.state.forced(new, drafts)
        own.forced = max(min(len(forced) - is_pending - 1, self._config.num_speculative_tokens), 0)
        if len(drafts) >= own.most:
            return None
        gain = own.chance * float(own.rate) - self._least_chance(sequence, costs)
        drafts += forced[: own.most - len(drafts)]
        chance, lowest = own.chance, self._least_chance(sequence, costs)
        guesses = own.lookup.guess(drafts, own.most - len(drafts), lowest / chance)
        for guess in guesses:
            if (chance := chance * guess.chance) < self._least_chance(sequence, costs):
                break
            drafts.append(guess.token)
        return None if forced or (guesses and guesses[0].chance > float(own.rate)) else gain

    def _add_drawn(self, sequence: Sequence, drawn: list[Drawn], costs: StepCosts) -> bool:
        """Replace the guesses by those that are worth a row. Returns whether more may follow."""
        own, sampling = self._sequences[sequence], sequence.request.job.sampling
        del sequence.drafts[len(own.bins) :]
        for token, confidence in drawn:
            # A broken model's confidence is NaN, which is not above zero.
            level = min(int(confidence * _BINS), _BINS - 1) if confidence > 0 else 0
            bin_ = sampling.temperature > 0, level
            chance = own.chance * float(self._bin_rates[bin_])
            # The first is always verified, which keeps the rates up to date.
            if own.bins and chance < self._least_chance(sequence, costs):
                return False
            own.chance = chance
            own.bins.append(bin_)
            sequence.drafts.append(token)
            if sampling.finish(token, sequence.generated + len(sequence.drafts)):
                return False
        return bool(drawn)
