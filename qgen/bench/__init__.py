"""Timing qgen's kernels beside the memory limit and the installed peers."""
