"""Qwen3. Text only."""
