"""Find the reasoning and the tool calls in a model's output, and write grammars for them."""
