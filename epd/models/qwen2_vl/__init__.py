"""Qwen2-VL: one tower pass over a picture of any shape, and MRoPE. Later Qwens build on it."""
