"""Matmuls in CUDA."""
