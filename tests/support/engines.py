"""An engine by itself, with the least that a stage would do for it."""

import time
from collections import defaultdict
from contextlib import nullcontext

import torch

from epd.engine.cache.manager import CacheManager
from epd.engine.core import Engine
from epd.engine.outputs import FirstTokens
from epd.engine.runner import Runner
from epd.engine.sampling.grammar import Vocabulary
from epd.engine.sampling.grammar_compiler import GrammarCompiler
from epd.engine.scheduler import Scheduler
from epd.kernels.select import decoder_kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.protocol.messages import Failed, Job, Token
from epd.protocol.prompt import Prompt
from epd.protocol.sampling import Sampling


class GivenDrafts:
    """In place of a speculator, for a test that decides which drafts are right."""

    def __init__(self, proposer):
        self._proposer = proposer

    def propose(self, sequences):
        for sequence in sequences:
            sequence.drafts = self._proposer(sequence.tokens)
        return {}

    def review(self, chunks, results):
        pass

    def count(self, chunks, seconds):
        pass

    def is_worth_waiting(self, sequences):
        return True


class Driver:
    def __init__(
        self,
        family,
        blocks=64,
        sequences=8,
        budget=64,
        proposer=None,
        runs_ahead=False,
        speculator=None,
        dtype=torch.float32,
        quantization=None,
    ):
        """`speculator` makes one from the runner. `proposer` gives drafts for a list of tokens."""
        config, kernels = family.decoder, decoder_kernels(torch.device("cpu"), dtype, quantization)
        runner = Runner(Decoder(config, family.weights(), kernels, Ranks()), blocks)
        cache = CacheManager(config.cache_groups, runner.blocks)
        grammars = GrammarCompiler(Vocabulary(family.checkpoint, config.vocab_size))
        speculator = GivenDrafts(proposer) if proposer else speculator and speculator(runner)
        scheduler = Scheduler(cache, sequences, budget)
        self.engine = Engine(scheduler, runner, grammars, None, runs_ahead, speculator=speculator)
        self.tokens = defaultdict(list)  # by request and choice
        self.errors = {}
        self.steps = 0

    def add(self, name, prompt, choices=1, **sampling):
        arrival = (0, time.monotonic())
        job = Job(Prompt(tuple(prompt)), Sampling(**sampling), arrival, tuple(range(choices)))
        self.engine.add(name, job)

    def step(self):
        engine = self.engine
        engine.admit()
        self.steps += engine.step(nullcontext)
        while engine.outputs:
            match output := engine.outputs.popleft():
                case FirstTokens(request_id=name, tokens=tokens):
                    engine.start_decoding(name, {token.choice: token.token for token in tokens})
                    for token in tokens:
                        self.tokens[name, token.choice].append(token)
                case Token():
                    self.tokens[output.request_id, output.choice].append(output)
                case Failed():
                    self.errors[output.request_id] = output.error

    def run(self):
        """To the end. Returns the token ids by request and choice."""
        while self.engine.requests or self.engine.cache.held:
            self.step()
        return {key: [token.token for token in tokens] for key, tokens in self.tokens.items()}
