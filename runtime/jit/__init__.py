"""Compiling, caching, choosing and launching kernels. It knows no kernel family."""
