"""Matmuls in Triton, for any pair of arrays."""
