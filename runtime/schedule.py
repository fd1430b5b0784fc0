"""Cutting a job into kernels.

A statistic whose cell fits in a tile is reduced in registers. Any other takes an earlier pass over the
source, which runs the same generated producer and quantizer with their stores left out.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from qgen.dsl.levels import ALL, ELEMENT, ROW, Level
from qgen.runtime import shapes
from qgen.runtime.job import BlockTable, Job, Members, Operand, Plain, Produced, Quantized, Slots
from qgen.runtime.kernel import Cells, Emit, InTile, Kernel, Storage
from qgen.runtime.layouts import multiple
from qgen.runtime.operands import Operands
from qgen.runtime.scheme import Needs, Quantizer, Reduce
from qgen.runtime.shapes import Triple
from qgen.runtime.tiling import Style, Tiling, divisor, fit, least_axes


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
    blocks: int
    """The tiles of all members."""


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


def page_sizes(job: Job, planned: Schedule) -> tuple[Triple, Triple, Triple, Triple, int]:
    """Divisors for the matrices, heads, block size and sequence length, and the cache's blocks."""
    routing = job.routing
    blocks, block_size = (
        (routing.blocks, routing.block_size) if isinstance(routing, Slots | BlockTable) else (0, 1)
    )
    heads, length = job.size[1] if blocks else 1, routing.length if isinstance(routing, BlockTable) else 1
    return divisor(planned.size[0]), divisor(heads), divisor(block_size), divisor(length), blocks


def by_column(job: Job) -> bool:
    """Whether some field changes from one element of a row to the next."""
    return any(variant.levels[0].columns == 1 for variant in job.variants)


class _Scheduler:
    def __init__(self, job: Job, taste: Taste) -> None:
        self.job, self.taste = job, taste
        self.keys: dict[int, int] = {}
        self.keys_meet = False
        self.fetched: dict[int, Cells] = {}
        sink = job.sink.variant if isinstance(job.sink, Quantized) else None
        self.quantizer, self.produced = (sink and sink.quantizer) or Quantizer((), {}, ()), 0
        if isinstance(job.source, Produced):
            producer = job.source.producer
            self.produced = len(producer.statistics)
            self.quantizer = self.quantizer.after(producer.statistics, producer.needs)
        self.span = sink.record.span if sink and sink.record else 1
        self.operands = Operands(job, self._chunk())
        self.chunk, self.size = self.operands.chunk, self.operands.size
        self.source, self.sink = self.operands.source(), self.operands.sink()

    def schedule(self) -> Schedule:
        stages: dict[int, int] = {}
        for index in sorted(self._needed(self.quantizer.needs)):
            reduce = self.quantizer.statistics[index]
            if not (self._holds_rows() if index < self.produced else self._fits(reduce.level)):
                stages[index] = 1 + max((stages.get(i, 0) for i in self._needed(reduce.needs)), default=0)
        last = max(stages.values(), default=0)
        if last and isinstance(self.job.routing, Slots):
            raise ValueError(f"a head of {self.size[2]} values is too long for one tile")
        # Arrays of keys and parts join the operands as passes are planned, and every kernel takes them all.
        drafts = [self._draft([i for i in stages if stages[i] == stage]) for stage in range(1, last + 2)]
        passes = tuple(self._finish(*draft, before=n, after=last - n) for n, draft in enumerate(drafts))
        operands = self.operands
        return Schedule(self.size, tuple(operands.all), operands.offsets, self.keys, self.keys_meet, passes)

    def _chunk(self) -> int:
        extents = [level.columns for v in self.job.variants for level in v.levels if level.columns != 1]
        common = math.gcd(1 << 15, *extents, *(v.record.span for v in self.job.variants if v.record))
        chunk = self.taste.chunk(self.job, common)
        if any(v.record is None and chunk * v.bits % 8 for v in self.job.variants):
            raise Unfusable
        return chunk

    def _fits(self, level: Level) -> bool:
        if level.matrices == ALL or level.rows == ALL:
            return False
        finer = [finer for finer in self.job.variants[-1].levels if finer.within(level)]
        down, across = least_axes([*finer, level], self.span, self.size[2])
        return max(1 << across.bits, self.chunk) << down.bits <= self.taste.max_slots(self.chunk)

    def _holds_rows(self) -> bool:
        """Whether a producer's statistics can be had in the sink's own tiles, which may want to be tall."""
        levels = self.job.variants[-1].levels
        tall = (level.rows > 1 or (level.rows == ALL and level.columns != ALL) for level in levels)
        return self._fits(ROW) and not any(tall)

    def _needed(self, needs: Needs, known: Collection[int] = ()) -> set[int]:
        return self.quantizer.behind(needs, self.job.given, known)

    def _draft(self, emitted: list[int]) -> tuple[Tiling, dict[int, InTile | Emit | Cells], list[Fold]]:
        statistics, gathers = self.quantizer.statistics, bool(emitted)
        needed = self._needed(tuple(emitted) or self.quantizer.needs, self.fetched)
        local = [i for i in needed if i not in self.fetched and i not in emitted]
        held = {level for i in local for level in (statistics[i].over, statistics[i].level)}
        if any(index < self.produced for index in emitted) and self._fits(ROW):
            held.add(ROW)  # its sum is then whole, with nothing left to fold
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
        operand = Operand((0 if level.matrices == ALL else matrix, row, column), 4)
        return self.operands.cells(self.operands.add(operand), level)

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
            routing=self.operands.routing(),
            dtype=self.job.dtype,
            tiling=tiling,
            operands=tuple(operand.itemsize if operand else 0 for operand in self.operands.all),
            given=self.operands.given(),
            statistics=tuple(uses.get(i) for i in range(len(self.quantizer.statistics))),
            aligned=self.operands.aligned(),
            wide=max(rows, columns, *self._spans()) >= 1 << 30,
            gathers=after > 0,
            follows_own=before > 0,
            backwards=after % 2 == 1,  # each pass starts where the last left data in the cache
            arch=self.job.arch,
        )
        tiles = matrices, -(-rows // tiling.rows.extent), -(-columns // tiling.columns.extent)
        blocks = math.prod(tiles) * (self.job.routing.count if isinstance(self.job.routing, Members) else 1)
        if blocks >= 1 << 30:
            raise ValueError(f"a tensor of {matrices} matrices of {rows} by {columns} needs too many tiles")
        return Pass(kernel, tiles, tuple(folds), blocks)

    def _spans(self) -> Iterable[int]:
        """The byte counts that a kernel holds in a row or column number's type."""
        yield from (variant.row_bytes(self.size[2]) for variant in self.job.variants)
        yield from (max(o.strides[1:]) * o.itemsize // 2 for o in self.operands.all if o)


def _in_tile(tiling: Tiling, level: Level) -> InTile:
    rows, columns = tiling.rows.bits_of(level.rows), tiling.columns.bits_of(level.columns)
    assert rows is not None and columns is not None
    return InTile(rows, columns)
