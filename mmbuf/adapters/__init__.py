"""One module for each framework, over the core. `docs/internals.md` says what they use."""
