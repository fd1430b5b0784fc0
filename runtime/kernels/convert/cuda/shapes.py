"""Launch shapes of the CUDA kernels, as measured on an H100 and an H200."""

from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.records import CODES
from qgen.runtime.core.archs import features
from qgen.runtime.core.operand import Plain
from qgen.runtime.kernels.common import placement
from qgen.runtime.kernels.common.reader import Storage, Values
from qgen.runtime.kernels.common.tiling import Style, Tiling
from qgen.runtime.kernels.convert.kernel import Computed, Kernel
from qgen.runtime.kernels.convert.problem import BlockTable, ConvertProblem, Produced
from qgen.runtime.kernels.convert.schedule import by_column

# (elements in a chunk, chunks for each thread, threads, chunks along a row)
SHAPES = {
    "quantize": (16, 1, 128, 32),
    "quantize narrow": (32, 1, 128, 32),
    "quantize by column": (8, 4, 128, 32),
    "gather": (16, 4, 256, 512),
    "gather by column": (8, 8, 256, 16),
    "gather produced": (16, 2, 256, 32),
    "gather produced by column": (8, 4, 256, 16),
    "dequantize": (8, 2, 128, 32),
    "dequantize narrow": (16, 1, 128, 32),
    "dequantize records or pages": (16, 2, 128, 32),
}
MAX_SLOTS = 32768
MAX_UNROLL = 8
BOTH_WAYS_THREADS, BOTH_WAYS_BLOCKS = 256, 3
GROWTH = ((128, 32), (256, 64))
"""Where cells enlarge a tile: beyond so many threads, each takes more elements, up to so many."""
REGISTERS = 64
FEWER_REGISTERS = {16: 32, 32: 48}
"""For a light quantizer, by a thread's elements. Faster memory needs more blocks to keep it busy."""
NORM_REGISTERS = (56, 72)
"""For a producer with statistics, whose barriers want more blocks: without a residual to write, and with."""
LIGHT, HEAVY = 4, 10
"""A quantizer that does more work than these needs its registers, and holds fewer elements."""


def _shape(problem: ConvertProblem, gathers: bool = False) -> tuple[int, int, int, int]:
    """Codes narrower than a byte leave less time for each element, so a thread's set-up serves more."""
    columns = " by column" if by_column(problem) else ""
    narrow = any(variant.bits < 8 for variant in problem.variants[-1:]) and not columns
    if isinstance(problem.output, Plain):
        searches = isinstance(problem.routing, BlockTable) or any(
            variant.record for variant in problem.variants
        )
        return SHAPES["dequantize" + (" records or pages" if searches else " narrow" if narrow else "")]
    if gathers and isinstance(problem.input, Produced):
        return SHAPES["gather produced" + columns]
    if gathers:
        return SHAPES["gather" + columns]
    return SHAPES["quantize" + (" narrow" if narrow and problem.work <= HEAVY else columns)]


def _chunks_each(problem: ConvertProblem, chunk: int, gathers: bool) -> int:
    """A thread takes twice as many where a scheme's cells halve the widest chunk."""
    widest, each = _shape(problem, gathers)[:2]
    return 2 * each if chunk < widest == 32 else each


def chunk(problem: ConvertProblem, most: int) -> int:
    most = min(most, _shape(problem)[0])
    for variant in problem.variants:
        levels = {field.name: field.level for field in variant.fields} | {CODES: ELEMENT}
        for piece in variant.record.pieces if variant.record else ():
            if levels[piece.source].columns == 1 and piece.base == 2:
                most = placement.widest_chunk(piece, most)
    return most


def max_slots(chunk: int) -> int:
    return min(MAX_SLOTS, 1024 * MAX_UNROLL * chunk)


def style(problem: ConvertProblem, chunk: int, gathers: bool) -> Style:
    threads, run = _shape(problem, gathers)[2:]
    return Style(slots=chunk * _chunks_each(problem, chunk, gathers) * threads, run=chunk * run)


def unroll(problem: ConvertProblem, tiling: Tiling, gathers: bool) -> int:
    if problem.both_ways:
        return tiling.slots // tiling.chunk // BOTH_WAYS_THREADS
    chunks, each = tiling.slots // tiling.chunk, _chunks_each(problem, tiling.chunk, gathers)
    for threads, held in (
        GROWTH if problem.work <= LIGHT and not isinstance(problem.input, Produced) else GROWTH[:1]
    ):
        threads = max(threads, _shape(problem, gathers)[2])
        while chunks // each > threads and each < MAX_UNROLL and each * tiling.chunk < held:
            each *= 2
    return each


def _is_light(kernel: Kernel) -> bool:
    """Whether it does little to whole chunks of plain values."""
    output = kernel.output
    if not (isinstance(kernel.input, Values) and isinstance(output, Storage) and output.variant.quantizer):
        return False
    is_usual = kernel.aligned and features(kernel.arch).fp8_casts and not (kernel.gathers or kernel.routing)
    wanted = 16 if output.variant.bits == 8 else 32
    return (
        is_usual
        and output.variant.quantizer.work <= LIGHT
        and not kernel.applied
        and kernel.tiling.chunk == wanted
    )


def resident_blocks(kernel: Kernel, threads: int, launched: int) -> int:
    """How many blocks must fit a multiprocessor. Unbounded, the compiler spends registers on rare paths."""
    if kernel.side:
        return BOTH_WAYS_BLOCKS
    held = kernel.tiling.slots // threads * kernel.dtype.itemsize // 4
    least = REGISTERS
    if _is_light(kernel) and kernel.tiling.slots // threads == kernel.tiling.chunk:
        least = FEWER_REGISTERS.get(kernel.tiling.slots // threads, least)
    if isinstance(kernel.input, Computed) and kernel.produced:
        least = NORM_REGISTERS[kernel.input.written is not None]
    return max(1, min(16, 65536 // (launched * max(least, (3 if kernel.gathers else 2) * held))))
