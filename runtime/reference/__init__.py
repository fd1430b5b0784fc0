"""The PyTorch backend: it runs on any device, and is written to be believed rather than to be fast."""
