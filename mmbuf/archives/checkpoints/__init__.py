"""Incremental checkpoints, whose parts are compact exports."""
