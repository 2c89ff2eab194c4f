"""Sources made of other sources: joined, cut, renamed or dealt out."""
