"""Finding what is whole after a crash, and what is damaged."""
