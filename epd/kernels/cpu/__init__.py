"""Hot operations in C, compiled on first use for the CPU that runs them."""
