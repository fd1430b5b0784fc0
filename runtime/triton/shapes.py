"""Launch shapes of the Triton kernels, as measured on an H100."""

from qgen.runtime.job import Job, Plain, Produced
from qgen.runtime.kernel import Computed, Kernel, Values
from qgen.runtime.schedule import by_column
from qgen.runtime.tiling import Style, Tiling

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


def _shape(job: Job, gathers: bool) -> tuple[int, int, int]:
    if isinstance(job.sink, Plain):
        return SHAPES["dequantize"]
    if job.work > HEAVY and not gathers:
        return SHAPES["quantize heavy"]
    return SHAPES[
        ("gather" if gathers and not isinstance(job.source, Produced) else "quantize")
        + (" by column" if by_column(job) else "")
    ]


def chunk(job: Job, most: int) -> int:
    return min(most, 16)


def max_slots(chunk: int) -> int:
    return MAX_SLOTS


def style(job: Job, chunk: int, gathers: bool) -> Style:
    return Style(*_shape(job, gathers)[:2])


def run(kernel: Kernel) -> int:
    """How many neighbouring elements a thread holds. Threads that store values store one vector each."""
    return min(kernel.tiling.chunk, 8 if isinstance(kernel.sink, Values) else 16)


def threads(job: Job, tiling: Tiling, gathers: bool) -> int:
    slots, _, each = _shape(job, gathers)
    holds_more = tiling.slots > slots and (job.work <= LIGHT or tiling.slots >= MAX_THREADS * each)
    held = HELD if holds_more and not isinstance(job.source, Produced) else each
    return min(MAX_THREADS, tiling.slots // held)


def registers(kernel: Kernel, threads: int) -> int | None:
    """A bound, where the compiler would take so many that too few blocks fit a multiprocessor."""
    held = kernel.tiling.slots // threads
    wanted = kernel.source.written is None if isinstance(kernel.source, Computed) else held == HELD
    return (
        2 * held
        if wanted and 32 <= held <= HELD and not kernel.gathers and kernel.dtype.itemsize == 2
        else None
    )
