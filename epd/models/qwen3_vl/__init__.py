"""Qwen3-VL: interleaved MRoPE, deep-stack features, and timestamps written as text."""
