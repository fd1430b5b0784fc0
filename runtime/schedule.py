"""Cutting a job into kernels.

A statistic whose cell fits in a tile is reduced in registers. Any other takes an earlier pass over the
source, which runs the same generated quantizer with its stores left out.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from qgen.dsl.levels import ALL, ELEMENT, Level
from qgen.runtime import shapes
from qgen.runtime.job import Job, Operand, Plain, Quantized
from qgen.runtime.kernel import ByValue, Cells, Emit, InTile, Kernel, Storage, Values
from qgen.runtime.layouts import ROW_MAJOR, Layout, multiple
from qgen.runtime.scheme import Needs, Quantizer, Reduce
from qgen.runtime.shapes import Triple
from qgen.runtime.tiling import Style, Tiling, fit, least_axes


class Taste(Protocol):
    """A backend's launch shapes."""

    def chunk(self, job: Job, most: int) -> int: ...

    def max_slots(self, chunk: int) -> int: ...

    def style(self, job: Job, chunk: int, gathers: bool) -> Style: ...


class Unfusable(Exception):
    """No chunk suits both ends of a requantization."""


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
    tiles: Triple
    folds: tuple[Fold, ...]


@dataclass(frozen=True)
class Schedule:
    size: Triple
    operands: tuple[Operand | None, ...]
    """The job's own, then the ones below, which exist only while it runs."""
    offsets: dict[int, Plain]
    keys: dict[int, int]
    """The length of each array of keys."""
    keys_meet: bool
    """Whether several patches share some key. Each key must then start as zero."""
    passes: tuple[Pass, ...]


def schedule(job: Job, taste: Taste) -> Schedule:
    return _Scheduler(job, taste).schedule()


def by_column(job: Job) -> bool:
    """Whether some field changes from one element of a row to the next."""
    return any(variant.levels[0].columns == 1 for variant in job.variants)


class _Scheduler:
    def __init__(self, job: Job, taste: Taste) -> None:
        self.job, self.taste = job, taste
        self.operands: list[Operand | None] = [*job.source.operands, *job.sink.operands, *job.given.values()]
        self.offsets: dict[int, Plain] = {}
        self.keys: dict[int, int] = {}
        self.keys_meet = False
        self.fetched: dict[int, Cells] = {}
        sink = job.sink.variant if isinstance(job.sink, Quantized) else None
        self.quantizer = (sink and sink.quantizer) or Quantizer((), {}, ())
        self.span = sink.record.span if sink and sink.record else 1
        self.chunk = self._chunk()
        self.size = self._merged_size()
        if self.chunk > 16 and not self._aligned():  # a shorter chunk may still be whole
            self.chunk = 16
        self.source, self.sink = self._end(job.source, 0), self._end(job.sink, len(job.source.operands))

    def schedule(self) -> Schedule:
        stages: dict[int, int] = {}
        for index, reduce in enumerate(self.quantizer.statistics):
            if index in self._needed(self.quantizer.needs, through=True) and not self._fits(reduce.level):
                stages[index] = 1 + max((stages.get(i, 0) for i in self._needed(reduce.needs)), default=0)
        last = max(stages.values(), default=0)
        # Arrays of keys and parts join the operands as passes are planned, and every kernel takes them all.
        drafts = [self._draft([i for i in stages if stages[i] == stage]) for stage in range(1, last + 2)]
        passes = [self._finish(*draft, before=n, after=last - n) for n, draft in enumerate(drafts)]
        return Schedule(
            self.size, tuple(self.operands), self.offsets, self.keys, self.keys_meet, tuple(passes)
        )

    def _chunk(self) -> int:
        extents = [level.columns for v in self.job.variants for level in v.levels if level.columns != 1]
        common = math.gcd(1 << 15, *extents, *(v.record.span for v in self.job.variants if v.record))
        chunk = self.taste.chunk(self.job, common)
        if any(v.record is None and chunk * v.bits % 8 for v in self.job.variants):
            raise Unfusable
        return chunk

    def _merged_size(self) -> Triple:
        """Many short matrices fill tiles better as one tall one, where nothing tells them apart."""
        matrices, rows, columns = size = self.job.size
        ends = (self.job.source, self.job.sink)
        levels = [level for variant in self.job.variants for level in variant.levels]
        if (
            matrices == 1
            or any(level.rows != level.matrices for level in levels)
            or any(r.ordered and r.level.matrices == ALL for r in self.quantizer.statistics)
            or any(
                end.scattered if isinstance(end, Plain) else any(x.row_digits for x in end.layouts)
                for end in ends
            )
        ):
            return size
        placed = list(zip(self._levels_of_operands(), self.operands, strict=True))
        by_row = [(i, o) for i, (level, o) in enumerate(placed) if o and level.matrices != ALL]
        if rows > 1 and any(o.strides[0] != rows * o.strides[1] for _, o in by_row):
            return size
        for i, o in by_row if rows == 1 else ():
            self.operands[i] = Operand((0, o.strides[0], o.strides[2]), o.itemsize, o.address)
        return 1, matrices * rows, columns

    def _levels_of_operands(self) -> Iterable[Level]:
        for end in (self.job.source, self.job.sink):
            yield ELEMENT
            if isinstance(end, Quantized):
                yield from (field.level for field in end.variant.separate_fields)
        yield from (self.job.variants[-1].arguments[name].level for name in self.job.given)

    def _add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def _end(self, end: Plain | Quantized, first: int) -> Values | Storage:
        if isinstance(end, Plain):
            if not end.scattered:
                return Values(first)
            offsets = self._add(Operand((1, 0, 0), 8))
            self.offsets[offsets] = end
            return Values(first, offsets)
        own = zip(end.variant.separate_fields, end.layouts, strict=True)
        cells = {f: self._cells(first + 1 + i, f.level, layout) for i, (f, layout) in enumerate(own)}
        vector = self.chunk * end.variant.bits // 8
        alignment = math.gcd(end.variant.row_bytes(self.size[2]) if end.variant.record else vector, 16)
        alignment = math.gcd(alignment, self._alignment(first)) if self._aligned() else 1
        return Storage(end.variant, first, tuple(map(cells.get, end.variant.fields)), alignment)

    def _cells(self, index: int, level: Level, layout: Layout = ROW_MAJOR) -> Cells:
        operand = self.operands[index]
        assert operand is not None
        packed = (
            level.columns == 1 and not layout.column_digits and self._has_vectors(index, 8 * operand.itemsize)
        )
        return Cells(index, level, operand.itemsize, packed, layout.row_digits, layout.column_digits)

    def _alignment(self, index: int) -> int:
        """In bytes, of every row of an operand; 0 if rows are not contiguous."""
        operand = self.operands[index]
        assert operand is not None
        matrix, row, column = operand.strides
        return math.gcd(16, operand.address, matrix * operand.itemsize, row * operand.itemsize) * (
            column == 1
        )

    def _has_vectors(self, index: int, bits: int) -> bool:
        wanted = math.gcd(16, self.chunk * bits // 8)
        return self.size[2] % self.chunk == 0 and self._alignment(index) >= wanted

    def _aligned(self) -> bool:
        def whole(end: Plain | Quantized, index: int) -> bool:
            if isinstance(end, Quantized):
                return (
                    self._has_vectors(index, end.variant.bits)
                    if not end.variant.record
                    else self._alignment(index) > 0
                )
            size = end.values.itemsize
            return self._has_vectors(index, 8 * size) and all(
                step * size % 16 == 0 for _, step in end.scattered
            )

        ends = whole(self.job.source, 0) and whole(self.job.sink, len(self.job.source.operands))
        return ends and self.size[2] % self.chunk == 0

    def _fits(self, level: Level) -> bool:
        if level.matrices == ALL or level.rows == ALL:
            return False
        finer = [finer for finer in self.job.variants[-1].levels if finer.within(level)]
        down, across = least_axes(finer, self.span, self.size[2])
        return max(1 << across.bits, self.chunk) << down.bits <= self.taste.max_slots(self.chunk)

    def _needed(self, needs: Needs, through: bool = True) -> set[int]:
        """The statistics behind `needs`; unless `through`, not those behind one that is fetched."""
        found: set[int] = set()
        seen, waiting = set(needs), list(needs)
        while waiting:
            need = waiting.pop()
            if isinstance(need, str):
                more = () if need in self.job.given else self.quantizer.givable[need]
            else:
                found.add(need)
                more = self.quantizer.statistics[need].needs if through or need not in self.fetched else ()
            waiting += set(more) - seen
            seen.update(more)
        return found

    def _draft(self, emitted: list[int]) -> tuple[Tiling, dict[int, InTile | Emit | Cells], list[Fold]]:
        statistics, gathers = self.quantizer.statistics, bool(emitted)
        needed = self._needed(tuple(emitted) or self.quantizer.needs, through=False)
        local = [i for i in needed if i not in self.fetched and i not in emitted]
        held = {level for i in local for level in (statistics[i].over, statistics[i].level)}
        down, across = least_axes(held, 1 if gathers else self.span, self.size[2])
        style = self.taste.style(self.job, self.chunk, gathers)
        tiling = fit(down, across, self.size[2], self.chunk, style, self.taste.max_slots(self.chunk))

        uses: dict[int, InTile | Emit | Cells] = {i: self.fetched[i] for i in needed if i in self.fetched}
        uses |= {i: _in_tile(tiling, statistics[i].level) for i in local}
        folds = []
        for index in emitted:
            reduce = statistics[index]
            within, patch = self._patch(tiling, reduce, reduce.over in held or reduce.over == ELEMENT)
            self.fetched[index] = totals = self._scratch(reduce.level)
            if reduce.ordered:
                uses[index] = Emit(within, patch, parts := self._scratch(patch))
                folds.append(Fold(reduce, patch, parts.operand, totals.operand))
            else:
                uses[index] = Emit(within, patch, totals)
                self.keys[totals.operand] = math.prod(reduce.level.cells(*self.size))
                self.keys_meet |= patch.cells(*self.size) != reduce.level.cells(*self.size)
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
        return self._cells(
            self._add(Operand((0 if level.matrices == ALL else matrix, row, column), 4)), level
        )

    def _finish(
        self,
        tiling: Tiling,
        uses: dict[int, InTile | Emit | Cells],
        folds: list[Fold],
        before: int,
        after: int,
    ) -> Pass:
        matrices, rows, columns = self.size
        if isinstance(self.sink, Storage) and not after:  # some tile must own each row of padding
            padded = [multiple(cells.row_digits) * cells.level.rows for cells in self.sink.fields if cells]
            rows = shapes.round_up(rows, max([1, *padded]))
        kernel = Kernel(
            source=self.source,
            sink=self.sink,
            dtype=self.job.dtype,
            tiling=tiling,
            operands=tuple(operand.itemsize if operand else 0 for operand in self.operands),
            given=tuple(self._given()),
            statistics=tuple(uses.get(i) for i in range(len(self.quantizer.statistics))),
            aligned=self._aligned(),
            wide=max(rows, columns, *self._spans()) >= 1 << 30,
            gathers=after > 0,
            follows_own=before > 0,
            backwards=after % 2 == 1,  # each pass starts where the last left data in the cache
            arch=self.job.arch,
        )
        tiles = matrices, -(-rows // tiling.rows.extent), -(-columns // tiling.columns.extent)
        if math.prod(tiles) >= 1 << 31:
            raise ValueError(f"a tensor of {matrices} matrices of {rows} by {columns} needs too many tiles")
        return Pass(kernel, tiles, tuple(folds))

    def _spans(self) -> Iterable[int]:
        """The byte counts that a kernel holds in a row or column number's type."""
        yield from (variant.row_bytes(self.size[2]) for variant in self.job.variants)
        yield from (max(o.strides[1:]) * o.itemsize // 2 for o in self.operands if o)

    def _given(self) -> Iterable[Cells | ByValue | None]:
        first = len(self.job.source.operands) + len(self.job.sink.operands)
        places = {name: first + i for i, name in enumerate(self.job.given)}
        for name, argument in self.sink.variant.arguments.items() if isinstance(self.sink, Storage) else ():
            if name not in places:
                yield None
            else:
                yield (
                    self._cells(places[name], argument.level)
                    if self.job.given[name]
                    else ByValue(places[name])
                )


def _in_tile(tiling: Tiling, level: Level) -> InTile:
    rows, columns = tiling.rows.bits_of(level.rows), tiling.columns.bits_of(level.columns)
    assert rows is not None and columns is not None
    return InTile(rows, columns)
