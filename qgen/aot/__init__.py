"""Compiling kernels ahead of time, for GPUs that need not be present."""
