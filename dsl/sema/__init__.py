"""Syntax to the checked model: names, inheritance and constants."""
