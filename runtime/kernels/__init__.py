"""The kernel families. Each has its problem, its list of implementations, and a folder for each backend."""
