"""Conversions in Triton."""
