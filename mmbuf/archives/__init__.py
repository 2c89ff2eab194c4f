"""Reading and writing whole buffers as files."""
