"""The one way to move a tensor: its producer exports a handle, and its consumer pulls."""
