"""Qwen2 and Qwen2.5. Text only."""
