"""Lowered scheme to source text: one jinja template and one small expression printer for each target."""
