"""Qwen3.5 with experts."""
