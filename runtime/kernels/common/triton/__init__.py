"""Code that Triton compiles. `qgen show` joins these files into one, so their names must not collide.

Every value is a tensor of [rows, chunks, elements of a chunk], with 1 wherever it does not vary.
Stored bits are int32. Memory is addressed as a flat list of runs, each a few neighbouring elements: Triton
then gives each thread whole runs, and nothing moves between threads from the load to the store.
"""

from qgen.runtime.jit.triton_interpreter import mend

mend()
