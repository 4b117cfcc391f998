"""Checkpoints, one folder a model family, and the decoder that they share."""
