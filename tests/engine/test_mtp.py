"""Qwen3.5's draft layer computes what plain torch does, with transformers' decoder layer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from epd.engine.speculation import mtp_model as drafting
from epd.layers import mtp
from epd.models.hub import open_model
from tests.engine.test_drafts import PROMPT
from tests.support.engines import Driver
from tests.support.speculators import Simulated, mtp_model
from tests.support.tiny_mtp import with_mtp

pytestmark = pytest.mark.slow

WINDOW = 20


class Reference:
    def __init__(self, oracle, folder):
        saved = load_file(folder / "model.safetensors")
        self.own = {n.removeprefix("mtp."): w for n, w in saved.items() if n.startswith("mtp.")}
        self.head, self.model = oracle.model.lm_head, oracle.model.model.language_model
        self.layer = type(self.model.layers[1])(self.model.config, 1)
        own = {n.removeprefix("layers.0."): w for n, w in self.own.items() if "layers.0." in n}
        self.layer.load_state_dict(_with_stacked_experts(own))

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], 1 + self.own[f"{name}.weight"], 1e-6)

    def logits(self, tokens, drafts, first):
        """After `tokens` and `drafts`, if the layer's rows start at token number `first`."""
        hidden = self.model(torch.tensor([tokens[:-1]])).last_hidden_state[0, first:]
        for depth in range(len(drafts) + 1):
            following = torch.tensor(tokens[first + 1 :] + drafts[:depth])
            embedded = self.norm(self.model.embed_tokens(following), "pre_fc_norm_embedding")
            joined = torch.cat([embedded, self.norm(hidden, "pre_fc_norm_hidden")], dim=1)
            x, rows = F.linear(joined, self.own["fc.weight"])[None], torch.arange(len(joined))
            angles = self.model.rotary_emb(x, (first + rows).expand(3, 1, -1))
            behind = rows[:, None] - rows
            mask = torch.where((behind >= 0) & (behind < WINDOW), 0, -torch.inf)[None, None]
            output = self.norm(self.layer(x, angles, attention_mask=mask)[0, -1:], "norm")
            hidden = torch.cat([hidden, output])
        return self.head(output)[0]


def _with_stacked_experts(weights):
    """transformers saves each expert under its own names, and holds them in two tensors."""

    def stack(name):
        own = [n for n in weights if n.startswith("mlp.experts.") and f".{name}_proj." in n]
        return torch.stack([weights.pop(n) for n in sorted(own)])

    if "mlp.experts.0.up_proj.weight" in weights:
        weights["mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], dim=1)
        weights["mlp.experts.down_proj"] = stack("down")
    return weights


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_each_pass_gives_the_logits_of_plain_torch(models, name, tmp_path, monkeypatch):
    """For two sequences, at several depths, and after their KV has wrapped around."""

    class Eager(Simulated):
        def _add_guesses(self, sequence, costs):
            return 9.0 if len(sequence.drafts) < min(self._sequences[sequence].most, 3) else None

        def _least_chance(self, sequence, costs):
            return 0

    def draw_drafts(branches, logits, kernel):
        for branch, own in zip(branches, logits, strict=True):
            passes.append((list(branch.room.sequence.tokens), list(branch.drawn), own.clone()))
        return draw(branches, logits, kernel)

    passes, draw = [], drafting.draw_drafts
    monkeypatch.setattr(drafting, "draw_drafts", draw_drafts)
    monkeypatch.setattr(mtp, "draft_head", lambda decoder, gain: decoder.head)  # not in four bits
    monkeypatch.setattr(mtp, "_WINDOW", WINDOW)
    monkeypatch.setattr(mtp, "_RING", 3)
    family = open_model(str(folder := with_mtp(models(name), tmp_path / "mtp", is_good=False)))
    driver = Driver(family, speculator=partial(Eager, model=mtp_model(family)))
    driver.add("r", PROMPT, 2, max_tokens=70, seed=1)
    driver.run()
    reference, checked = Reference(models(name).oracle, folder), passes[::17]
    assert {len(drafts) for _, drafts, _ in checked} == {0, 1, 2}
    assert len(checked[-1][0]) > len(PROMPT) + 3 * 16
    for tokens, drafts, logits in checked:
        expected = reference.logits(tokens, drafts, first=len(PROMPT))
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
