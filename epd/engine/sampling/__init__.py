"""From logits to tokens: grammars, penalties and the random draw."""
