"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and the tower of Qwen3-VL."""
