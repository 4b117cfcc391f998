"""Qwen3 with experts. Text only."""
