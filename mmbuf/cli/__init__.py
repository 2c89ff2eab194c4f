"""The `mmbuf` command."""
