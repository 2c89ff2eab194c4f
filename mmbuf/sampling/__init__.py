"""Which transitions to read."""
