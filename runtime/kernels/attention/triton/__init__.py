"""Attention in Triton, for any cache."""
