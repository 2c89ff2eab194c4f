"""What a batch holds: assembling chosen rows, reading ahead, and tensors."""
