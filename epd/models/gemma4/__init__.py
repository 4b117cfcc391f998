"""Gemma 4 in all its forms: E, dense, with experts, and Unified."""
