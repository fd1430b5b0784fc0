"""Code that Triton compiles. `qgen show` joins these files into one, so their names must not collide.

Every value is a tensor of [rows, chunks, elements of a chunk], with 1 wherever it does not vary.
Stored bits are int32.
"""
