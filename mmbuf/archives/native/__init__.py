"""mmbuf's own formats: buffers, exports and checkpoints."""
