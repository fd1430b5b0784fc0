"""Spec text to checked model to program.

`formats`, `levels` and `records` are plain data that the runtime shares, so this file imports nothing.
"""
