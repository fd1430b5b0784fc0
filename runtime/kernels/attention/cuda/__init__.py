"""Attention for a few query tokens in CUDA, on sm80 and later."""
