"""Each target, measured beside its peer in the same run. See `docs/performance.md`."""
