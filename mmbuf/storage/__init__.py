"""Where the bytes are: segments, blocks, logs, the memory budget, and the kernels."""
