"""One buffer in shards, on Ray."""
