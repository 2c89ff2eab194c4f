"""One module for each framework, over `common`. `docs/adapters/writing.md` builds one."""
