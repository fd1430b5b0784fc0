"""Launch shapes of the Triton kernels, as measured on an H100."""

from qgen.runtime.core.operand import Plain
from qgen.runtime.kernels.common.reader import Values
from qgen.runtime.kernels.common.tiling import Style, Tiling
from qgen.runtime.kernels.convert.kernel import Computed, Kernel
from qgen.runtime.kernels.convert.problem import ConvertProblem, Produced
from qgen.runtime.kernels.convert.schedule import by_column

# (elements in a tile, of those along a row, elements for each thread)
SHAPES = {
    "quantize": (4096, 1024, 32),
    "quantize heavy": (2048, 1024, 16),
    "quantize by column": (4096, 128, 32),
    "gather": (16384, 1024, 64),
    "gather by column": (16384, 64, 128),
    "dequantize": (4096, 1024, 32),
}
MAX_SLOTS = 32768
MAX_THREADS = 512
PREFETCHED = 1 << 21
"""So many of the first elements are prefetched while the kernel before is still running."""
HELD = 64
"""Elements for each thread, where a scheme's cells make the tile larger."""
LIGHT, HEAVY = 4, 10
"""A quantizer that does more work than these needs its registers, and holds fewer elements."""


def _shape(problem: ConvertProblem, gathers: bool) -> tuple[int, int, int]:
    if isinstance(problem.output, Plain):
        return SHAPES["dequantize"]
    if problem.work > HEAVY and not gathers:
        return SHAPES["quantize heavy"]
    return SHAPES[
        ("gather" if gathers and not isinstance(problem.input, Produced) else "quantize")
        + (" by column" if by_column(problem) else "")
    ]


def chunk(problem: ConvertProblem, most: int) -> int:
    return min(most, 16)


def max_slots(chunk: int) -> int:
    return MAX_SLOTS


def style(problem: ConvertProblem, chunk: int, gathers: bool) -> Style:
    return Style(*_shape(problem, gathers)[:2])


def run(kernel: Kernel) -> int:
    """How many neighbouring elements a thread holds. Threads that store values store one vector each."""
    return min(kernel.tiling.chunk, 8 if isinstance(kernel.output, Values) else 16)


def threads(problem: ConvertProblem, tiling: Tiling, gathers: bool) -> int:
    if problem.both_ways:
        return MAX_THREADS
    slots, _, each = _shape(problem, gathers)
    holds_more = tiling.slots > slots and (problem.work <= LIGHT or tiling.slots >= MAX_THREADS * each)
    held = HELD if holds_more and not isinstance(problem.input, Produced) else each
    return min(MAX_THREADS, tiling.slots // held)


def registers(kernel: Kernel, threads: int) -> int | None:
    """A bound, where the compiler would take so many that too few blocks fit a multiprocessor."""
    held = kernel.tiling.slots // threads
    wanted = kernel.input.written is None if isinstance(kernel.input, Computed) else held == HELD
    return (
        2 * held
        if wanted
        and not kernel.side
        and 32 <= held <= HELD
        and not kernel.gathers
        and kernel.dtype.itemsize == 2
        else None
    )
