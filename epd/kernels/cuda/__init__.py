"""The kernels for NVIDIA GPUs. Importing a module of this package imports Triton."""
