"""Launch shapes of the CUDA kernels. What the device reports chooses among them, when a call is bound."""

from qgen.dsl.ir.formats import TableFormat
from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.records import CODES
from qgen.runtime.core.archs import features
from qgen.runtime.core.operand import Plain
from qgen.runtime.core.shapes import round_up
from qgen.runtime.kernels.common import placement
from qgen.runtime.kernels.common.reader import Storage, Values
from qgen.runtime.kernels.common.tiling import Style, Tiling
from qgen.runtime.kernels.convert.kernel import Computed, Kernel
from qgen.runtime.kernels.convert.problem import BlockTable, ConvertProblem, Produced
from qgen.runtime.kernels.convert.schedule import SQUARE, by_column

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
BULK_GROWTH = ((128, 32), (128, 64))
"""Likewise for more tiles than the GPU holds. It has more bytes on their way, but a tile takes longer."""
REGISTERS = 64
FEWER_REGISTERS = {16: 32, 32: 48}
"""For a light quantizer, by a thread's elements. Faster memory needs more blocks to keep it busy."""
NORM_REGISTERS = (56, 72)
"""For a producer with statistics, whose barriers want more blocks: without a residual to write, and with."""
ROW_REGISTERS = 72
"""For threads that hold 64 elements of one row."""
PLAIN, LIGHT, HEAVY = 2, 4, 10
"""Beyond so much work a quantizer fetches ahead, needs its registers, and holds fewer elements."""
AHEAD_MICROSECONDS = 1.0
"""It fetches as far ahead as the memory reads in so long."""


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


def _has_room(problem: ConvertProblem) -> bool:
    """With a rotation or a third statistic, 64 elements spill from the registers."""
    quantizer = problem.variants[-1].quantizer
    return quantizer is not None and len(quantizer.statistics) <= 2 and not any(problem.rotations)


def unroll(problem: ConvertProblem, tiling: Tiling, gathers: bool, bulk: bool) -> int:
    if problem.both_ways:
        return tiling.slots // tiling.chunk // BOTH_WAYS_THREADS
    chunks, each = tiling.slots // tiling.chunk, _chunks_each(problem, tiling.chunk, gathers)
    # A producer's sums follow its threads, so its bits would change with its shape.
    grows = problem.work <= LIGHT and not isinstance(problem.input, Produced)
    for threads, held in (BULK_GROWTH if bulk and _has_room(problem) else GROWTH) if grows else GROWTH[:1]:
        threads = max(threads, _shape(problem, gathers)[2])
        while chunks // each > threads and each < MAX_UNROLL and each * tiling.chunk < held:
            each *= 2
    return each


def has_bulk(kernel: Kernel) -> bool:
    """Whether a second program for one matrix pays. Of square tiles, only for long groups both ways."""
    if not isinstance(kernel.output, Storage) or isinstance(kernel.input, Storage):
        return False
    variant = kernel.output.variant
    if not variant.quantizer or variant.quantizer.loops or not kernel.aligned:
        return False
    pays = variant.levels[0].columns == SQUARE if kernel.side else kernel.tiling.rows.extent < SQUARE
    return pays and not (kernel.gathers or kernel.routing or kernel.wide)


def prefetches(kernel: Kernel) -> bool:
    """Whether it has too much to do to keep the memory busy. On an H200 this slows the others by 5%."""
    assert isinstance(kernel.output, Storage)
    variant = kernel.output.variant
    if isinstance(kernel.input, Computed):
        return kernel.produced > 0 and kernel.input.written is None
    if kernel.side or not _is_light(kernel):
        return kernel.side != "transposed"
    in_table = any(isinstance(each, TableFormat) for each in variant.formats)
    is_plain = variant.quantizer and variant.quantizer.work <= PLAIN and kernel.tiling.chunk == 32
    return variant.bits < 8 and (in_table or variant.bits > 4 or not is_plain)


def rows_ahead(kernel: Kernel, columns: int, bandwidth: float) -> int:
    rows = int(AHEAD_MICROSECONDS * bandwidth) // (columns * kernel.dtype.itemsize)
    return round_up(rows, kernel.tiling.rows.extent)


def _is_light(kernel: Kernel) -> bool:
    """Whether it does little to plain values."""
    output = kernel.output
    if not (isinstance(kernel.input, Values) and isinstance(output, Storage) and output.variant.quantizer):
        return False
    is_usual = kernel.aligned and features(kernel.arch).fp8_casts and not (kernel.gathers or kernel.routing)
    stirs = kernel.applied or any(each.is_seed for each in output.variant.inputs)
    return is_usual and output.variant.quantizer.work <= LIGHT and not stirs


def resident_blocks(kernel: Kernel, threads: int, launched: int) -> int:
    """How many blocks must fit a multiprocessor. Unbounded, the compiler spends registers on rare paths."""
    if kernel.side:
        return BOTH_WAYS_BLOCKS
    elements, least = kernel.tiling.slots // threads, REGISTERS
    if isinstance(kernel.input, Computed) and kernel.produced:
        least = NORM_REGISTERS[kernel.input.written is not None]
    elif isinstance(kernel.output, Storage) and _is_light(kernel):
        if elements == (32 if kernel.output.variant.bits < 8 else 16) and kernel.tiling.chunk >= 16:
            least = FEWER_REGISTERS[elements]
        elif elements == 64 and kernel.tiling.rows.extent == 1:
            least = ROW_REGISTERS
    held = elements * kernel.dtype.itemsize // 4
    return max(1, min(16, 65536 // (launched * max(least, (3 if kernel.gathers else 2) * held))))
