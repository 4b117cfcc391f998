"""The Python API. docs/python.md shows its use."""
