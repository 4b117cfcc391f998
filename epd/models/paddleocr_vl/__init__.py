"""PaddleOCR-VL: a SigLIP tower over a picture of any shape, and a decoder with MRoPE."""
