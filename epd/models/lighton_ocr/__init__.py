"""LightOnOCR: Mistral 3's tower and projector, and Qwen3's decoder."""
