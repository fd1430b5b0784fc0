"""The permutation and the combination in Triton."""
