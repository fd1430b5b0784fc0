"""Cutting a problem into kernels.

A statistic whose cell fits in a tile is reduced in registers. Any other takes an earlier pass over the
input, which runs the same generated producer and quantizer with their stores left out.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from qgen.dsl.ir.levels import ALL, ELEMENT, ROW, Level
from qgen.runtime.core import shapes
from qgen.runtime.core.layouts import multiple
from qgen.runtime.core.operand import Array, Plain, Quantized
from qgen.runtime.core.scheme import Needs, Quantizer, Reduce
from qgen.runtime.core.shapes import Triple, ceil_div
from qgen.runtime.kernels.common.reader import Cells, Storage, common_chunk
from qgen.runtime.kernels.common.tiling import Axis, Style, Tiling, ceil_log2, divisor, fit, least_axes
from qgen.runtime.kernels.convert.arrays import ConvertArrays
from qgen.runtime.kernels.convert.kernel import Emit, InTile, Kernel
from qgen.runtime.kernels.convert.problem import BlockTable, ConvertProblem, Members, Produced, Slots

WIDE_GROUP = 4096
SQUARE = 128
"""The side of a tile that is quantized both ways."""


class Shapes(Protocol):
    """A backend's launch shapes."""

    def chunk(self, problem: ConvertProblem, most: int) -> int: ...

    def max_slots(self, chunk: int) -> int: ...

    def style(self, problem: ConvertProblem, chunk: int, gathers: bool) -> Style: ...


class Unfusable(Exception):
    """No tile suits both ends of a requantization, or a tensor and its transpose."""


class TooLong(ValueError):
    """A loop needs a statistic of a row that no tile holds."""


@dataclass(frozen=True)
class Fold:
    """Ordered statistics leave a part for each patch, which PyTorch folds into a cell's total."""

    reduce: Reduce
    patch: Level
    parts: int
    totals: int


@dataclass(frozen=True)
class Pass:
    kernel: Kernel
    folds: tuple[Fold, ...]
    across: int
    """The tiles along a row."""
    padding: int
    """Some tile must own each row of a layout's padding, so the rows are rounded up to this."""
    members: int

    def tiles(self, size: Triple) -> tuple[int, int]:
        """Those down a matrix, and those of all matrices and members."""
        down = -(-size[1] // self.padding * self.padding // self._height)
        return down, size[0] * down * self.across * self.members

    @cached_property
    def _height(self) -> int:
        return self.kernel.tiling.rows.extent


@dataclass(frozen=True)
class Schedule:
    size: Triple
    arrays: tuple[Array | None, ...]
    """The problem's own, then the ones below, which exist only while it runs."""
    offsets: dict[int, Plain]
    keys: dict[int, tuple[Level, Level]]
    """By its array, the level of each statistic that meets in keys, and its patch."""
    passes: tuple[Pass, ...]
    merged: bool

    def size_of(self, size: Triple) -> Triple:
        """As its kernels count it."""
        return (1, size[0] * size[1], size[2]) if self.merged else size

    def keys_meet(self, size: Triple) -> bool:
        """Whether several patches share some key. Each key must then start as zero."""
        return any(level.cells(*size) != patch.cells(*size) for level, patch in self.keys.values())


def schedule(problem: ConvertProblem, launch_shapes: Shapes) -> Schedule:
    return _Scheduler(problem, launch_shapes).schedule()


def page_sizes(problem: ConvertProblem) -> tuple[Triple, Triple, Triple, int]:
    """Divisors for the heads, block size and sequence length, and the cache's blocks."""
    routing = problem.routing
    blocks, block_size = (
        (routing.blocks, routing.block_size) if isinstance(routing, Slots | BlockTable) else (0, 1)
    )
    heads, length = problem.size[1] if blocks else 1, routing.length if isinstance(routing, BlockTable) else 1
    return divisor(heads), divisor(block_size), divisor(length), blocks


def by_column(problem: ConvertProblem) -> bool:
    """Whether some field changes from one element of a row to the next."""
    return any(variant.levels[0].columns == 1 for variant in problem.variants)


class _Scheduler:
    def __init__(self, problem: ConvertProblem, launch_shapes: Shapes) -> None:
        self.problem, self.launch_shapes = problem, launch_shapes
        self.keys: dict[int, tuple[Level, Level]] = {}
        self.fetched: dict[int, Cells] = {}
        output = problem.output.variant if isinstance(problem.output, Quantized) else None
        self.quantizer, self.produced = (output and output.quantizer) or Quantizer((), {}, ()), 0
        if isinstance(problem.input, Produced):
            producer = problem.input.producer
            self.produced = len(producer.statistics)
            self.quantizer = self.quantizer.after(producer.statistics, producer.needs)
        self.span = output.record.span if output and output.record else 1
        self.runs = {Level(1, 1, rotation.size) for rotation in problem.rotations if rotation}
        widths = [self.span, *(level.columns for level in (output.levels if output else ()))]
        if any(width % run.columns and run.columns % width for width in widths for run in self.runs):
            raise Unfusable
        self.arrays = ConvertArrays(problem, self._chunk())
        self.chunk, self.size = self.arrays.chunk, self.arrays.size
        self.input, self.output = self.arrays.input(), self.arrays.output()

    def schedule(self) -> Schedule:
        stages: dict[int, int] = {}
        for index in sorted(self._needed(self.quantizer.needs)):
            reduce = self.quantizer.statistics[index]
            if not (self._holds_rows() if index < self.produced else self._fits(reduce.level)):
                if reduce.in_loop:
                    raise TooLong(
                        f"a loop needs a statistic per {reduce.level}, and no tile holds {self.size[2]}"
                    )
                stages[index] = 1 + max((stages.get(i, 0) for i in self._needed(reduce.needs)), default=0)
        last = max(stages.values(), default=0)
        if last and isinstance(self.problem.routing, Slots):
            raise ValueError(f"a head of {self.size[2]} values is too long for one tile")
        # Arrays of keys and parts join the arrays as passes are planned, and every kernel takes them all.
        drafts = [self._draft([i for i in stages if stages[i] == stage]) for stage in range(1, last + 2)]
        passes = tuple(self._finish(*draft, before=n, after=last - n) for n, draft in enumerate(drafts))
        arrays = self.arrays
        return Schedule(self.size, tuple(arrays.all), arrays.offsets, self.keys, passes, arrays.merged)

    def _chunk(self) -> int:
        ends = (end for end in (self.problem.input, self.problem.output) if not isinstance(end, Produced))
        chunk = self.launch_shapes.chunk(self.problem, common_chunk(ends))
        chunk = min(chunk, 16) if self.problem.both_ways else chunk
        if any(v.record is None and chunk * v.bits % 8 for v in self.problem.variants):
            raise Unfusable
        return chunk

    def _fits(self, level: Level) -> bool:
        if level.matrices == ALL or level.rows == ALL:
            return False
        finer = [finer for finer in self.problem.variants[-1].levels if finer.within(level)]
        down, across = self._least_axes([*finer, level], self.span)
        if self.problem.both_ways:
            return max(across.extent, down.extent) <= SQUARE and level.columns != ALL
        return max(1 << across.bits, self.chunk) << down.bits <= self.launch_shapes.max_slots(self.chunk)

    def _least_axes(self, levels: Iterable[Level], span: int) -> tuple[Axis, Axis]:
        """A wide group that the whole row lies in takes no more slots than the row."""
        levels = [ROW if _spans_row(level, self.size[2]) and span == 1 else level for level in levels]
        return least_axes([*levels, *self.runs], span, self.size[2])

    def _holds_rows(self) -> bool:
        """Whether a producer's statistics can be had in the output's own tiles, which may want to be tall."""
        levels = self.problem.variants[-1].levels
        tall = (level.rows > 1 or (level.rows == ALL and level.columns != ALL) for level in levels)
        return self._fits(ROW) and not any(tall)

    def _needed(self, needs: Needs, known: Collection[int] = ()) -> set[int]:
        return self.quantizer.behind(needs, self.problem.given, known)

    def _draft(self, emitted: list[int]) -> tuple[Tiling, dict[int, InTile | Emit | Cells], list[Fold]]:
        statistics, gathers = self.quantizer.statistics, bool(emitted)
        needed = self._needed(tuple(emitted) or self.quantizer.needs, self.fetched)
        local = [i for i in needed if i not in self.fetched and i not in emitted]
        held = {level for i in local for level in (statistics[i].over, statistics[i].level)}
        if any(index < self.produced for index in emitted) and self._fits(ROW):
            held.add(ROW)  # its sum is then whole, with nothing left to fold
        down, across = self._least_axes(held, 1 if gathers else self.span)
        style = self.launch_shapes.style(self.problem, self.chunk, gathers)
        tiling = fit(down, across, self.size[2], self.chunk, style, self.launch_shapes.max_slots(self.chunk))
        if self.problem.both_ways:
            tiling = Tiling(down.grown(ceil_log2(SQUARE)), across.grown(ceil_log2(SQUARE)), self.chunk)

        uses: dict[int, InTile | Emit | Cells] = {i: self.fetched[i] for i in needed if i in self.fetched}
        uses |= {i: _in_tile(tiling, statistics[i].level) for i in local}
        folds = []
        for index in emitted:
            reduce = statistics[index]
            within, patch = self._patch(tiling, reduce, reduce.over in held or reduce.over == ELEMENT)
            self.fetched[index] = totals = self._scratch(reduce.level)
            if reduce.ordered:
                uses[index] = Emit(within, patch, parts := self._scratch(patch))
                folds.append(Fold(reduce, patch, parts.array, totals.array))
            else:
                uses[index] = Emit(within, patch, totals)
                self.keys[totals.array] = reduce.level, patch
        return tiling, uses, folds

    def _patch(self, tiling: Tiling, reduce: Reduce, held: bool) -> tuple[InTile, Level]:
        """The largest part of a cell that every tile holds whole, and that keeps the order of a sum."""
        over, level = reduce.over, reduce.level
        if not held:
            return InTile(0, 0), over
        start = _in_tile(tiling, over)
        across = tiling.columns.widest_patch(start.column_bits, level.columns)
        columns = ALL if over.columns == ALL else tiling.columns.extent_of(across)
        whole_rows = columns == level.columns or columns >= self.size[2]
        down = start.row_bits
        if whole_rows or not reduce.ordered:
            down = tiling.rows.widest_patch(down, level.rows)
        return InTile(down, across), Level(1, tiling.rows.extent_of(down), columns)

    def _scratch(self, level: Level) -> Cells:
        matrix, row, column = shapes.contiguous_strides(level.cells(*self.size))
        array = Array((0 if level.matrices == ALL else matrix, row, column), 4)
        return self.arrays.cells(self.arrays.add(array), level)

    def _finish(
        self,
        tiling: Tiling,
        uses: dict[int, InTile | Emit | Cells],
        folds: list[Fold],
        before: int,
        after: int,
    ) -> Pass:
        matrices, rows, columns = self.size
        fields = self.output.fields if isinstance(self.output, Storage) and not after else ()
        padding = max([1, *(multiple(cells.row_digits) * cells.level.rows for cells in fields if cells)])
        kernel = Kernel(
            input=self.input,
            output=self.output,
            routing=self.arrays.routing(after > 0),
            dtype=self.problem.dtype,
            tiling=tiling,
            arrays=self.arrays.itemsizes,
            given=self.arrays.given(),
            statistics=tuple(uses.get(i) for i in range(len(self.quantizer.statistics))),
            aligned=self.arrays.aligned,
            wide=self.arrays.is_wide(shapes.round_up(rows, padding)),
            gathers=after > 0,
            follows_own=before > 0,
            # Each pass starts where the last left data in the cache.
            backwards=after % 2 == 1 and not self.problem.is_transposed,
            side="transposed" if self.problem.is_transposed else "first" if self.problem.both_ways else None,
            arch=self.problem.arch,
            undone=self.problem.rotations[0],
            applied=self.problem.rotations[1],
        )
        is_square = tiling.rows == tiling.columns == Axis(ceil_log2(SQUARE)) and SQUARE % padding == 0
        if self.problem.both_ways and not (is_square and self.chunk >= 8 and not self.arrays.offsets):
            raise Unfusable
        members = self.problem.routing.count if isinstance(self.problem.routing, Members) else 1
        found = Pass(kernel, tuple(folds), ceil_div(columns, tiling.columns.extent), padding, members)
        if found.tiles(self.size)[1] >= 1 << 30:
            raise ValueError(f"a tensor of {matrices} matrices of {rows} by {columns} needs too many tiles")
        return found


def _spans_row(level: Level, columns: int) -> bool:
    return level.rows == 1 and level.columns.bit_count() == 1 and level.columns > max(columns, WIDE_GROUP)


def _in_tile(tiling: Tiling, level: Level) -> InTile:
    width = ALL if _spans_row(level, tiling.columns.extent) else level.columns
    rows, columns = tiling.rows.bits_of(level.rows), tiling.columns.bits_of(width)
    assert rows is not None and columns is not None
    return InTile(rows, columns)
