"""Weights that are repacked, so that each thread of a matmul loads its own fragments."""
