"""Adapters that PEFT itself writes, and the merged models that must give the same answers."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch

from tests.support.pictures import ask, noise

TOKENS = 10
TEXT = ask("Only text, but several blocks of it, and more than one step can take at once.")
PICTURE = ask(noise(1, (90, 40)), "What is this?")


def linear_modules(oracle, part=""):
    """The names of every linear layer of the `decoder`, of the `tower` or of both."""
    decoder = set(oracle.model.get_decoder().modules())
    return [
        name
        for name, module in oracle.model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and name != "lm_head"
        and part in ("", "decoder" if module in decoder else "tower")
    ]


def write_adapter(oracle, folder, part="", seed=0, **settings):
    """A seeded adapter in `folder`, with the oracle of its merged model."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": linear_modules(oracle, part)} | settings
    model = peft.get_peft_model(copy.deepcopy(oracle.model), peft.LoraConfig(**settings))
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            size = module.base_layer.weight.std().item() * module.in_features**0.5
            torch.nn.init.normal_(module.lora_B["default"].weight, std=0.1 * size)
    model.save_pretrained(folder)
    merged = copy.copy(oracle)
    merged.model, merged._answers = model.merge_and_unload().eval(), {}
    return SimpleNamespace(path=str(folder), oracle=merged)


def serving(**adapters):
    """The settings of a server with these adapters."""
    return {"enable_lora": True, "lora_modules": {n: a.path for n, a in adapters.items()}}


def check(server, name, oracle, messages, tokens=TOKENS):
    """The model `name` gives the oracle's tokens and logprobs."""
    completion = server.chat(messages, tokens, logprobs=True, model=name)
    choice = completion.choices[0]
    assert completion.model == name
    assert choice.token_ids == oracle.greedy(messages, tokens).token_ids
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(oracle.logprobs(messages, tokens), abs=2e-4)
    return completion
