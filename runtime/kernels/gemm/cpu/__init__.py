"""Matmuls on the CPU, which hold at most a slab of decoded weights."""
