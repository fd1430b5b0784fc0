"""The model to straight-line programs."""
