"""The hot operations: one plain torch reference, and fast paths tested against it."""
