"""Paged KV, continuous batching and sampling, for one worker."""
