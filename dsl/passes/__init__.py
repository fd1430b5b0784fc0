"""Rewrites and analyses of programs."""
