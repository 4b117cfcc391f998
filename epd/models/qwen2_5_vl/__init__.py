"""Qwen2.5-VL: Qwen2-VL with windowed vision attention, and video positions that follow time."""
