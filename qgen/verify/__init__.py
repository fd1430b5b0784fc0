"""Trying a scheme on the inputs that break quantizers."""
