"""Encode, prefill and decode as plain classes, and the worker that runs some of them."""
