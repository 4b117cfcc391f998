"""Gemma 3: a SigLIP tower over one square, and a decoder with mostly windowed layers."""
