"""Conversions in CUDA."""
