"""Readers of quantised checkpoints, one file a format. Each gives `Quantized` matrices."""
