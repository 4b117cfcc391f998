"""LLaVA-NeXT: a CLIP tower over a padded grid of tiles, and a Llama or Mistral decoder."""
