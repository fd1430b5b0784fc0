"""Conversions in PyTorch, on any device, written to be believed rather than to be fast."""
