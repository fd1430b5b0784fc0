"""A job's arrays as its kernels see them: their strides, their alignment, and the ends that they make up."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from qgen.dsl.levels import ALL, ELEMENT, Level
from qgen.runtime.job import BlockTable, Job, Members, Operand, Plain, Produced, Quantized, Slots, ValidRows
from qgen.runtime.kernel import ByValue, Cells, Computed, Passed, Routing, Storage, Values
from qgen.runtime.layouts import ROW_MAJOR, Layout
from qgen.runtime.shapes import Triple
from qgen.runtime.tiling import ceil_log2

LEAST_MEMBERS = 16
"""A kernel has room for a power of two of them, so that few lengths of list cause a compile."""


class Operands:
    """The job's own come first, and those that exist only while it runs are added after."""

    def __init__(self, job: Job, chunk: int) -> None:
        self.job, self.chunk = job, chunk
        self.all = list(job.operands)
        self.offsets: dict[int, Plain] = {}
        """The operands that list where a scattered tensor's matrices start."""
        self._sink = len(job.source.operands)
        self._given = self._sink + len(job.sink.operands)
        self.size = self._merged_size()
        if chunk > 16 and not self.aligned():  # a shorter chunk may still be whole
            self.chunk = 16

    def __getitem__(self, index: int) -> Operand:
        operand = self.all[index]
        assert operand is not None
        return operand

    def add(self, operand: Operand) -> int:
        self.all.append(operand)
        return len(self.all) - 1

    def source(self) -> Values | Storage | Computed:
        source = self.job.source
        if not isinstance(source, Produced):
            return self._end(source, 0)
        found: dict[str, Passed] = {n: self._values(t, i) for i, (n, t) in enumerate(source.tensors.items())}
        levels = {declared.name: declared.level for declared in source.producer.inputs}
        found |= {n: self._passed(i, levels[n]) for i, n in enumerate(source.given, len(source.tensors))}
        return Computed(source.producer, tuple(map(found.get, source.producer.names)))

    def sink(self) -> Values | Storage:
        return self._end(self.job.sink, self._sink)

    def given(self) -> tuple[Passed, ...]:
        """For each of the sink's arguments."""
        arguments = self.job.sink.variant.arguments if isinstance(self.job.sink, Quantized) else {}
        found = {n: self._passed(i, arguments[n].level) for i, n in enumerate(self.job.given, self._given)}
        return tuple(map(found.get, arguments))

    def routing(self) -> Routing | None:
        first, source = self._given + len(self.job.given), tuple(range(self._sink))
        match self.job.routing:
            case ValidRows():
                return Routing("valid rows", (first,))
            case Slots():
                return Routing("slots", (first,), tuple(range(self._sink, self._given)))
            case BlockTable(lengths=lengths):
                return Routing("block table", (first, first + 1) if lengths else (first,), source)
            case Members(count):
                return Routing("members", (), source, max(LEAST_MEMBERS, 1 << ceil_log2(count)))
        return None

    def cells(self, index: int, level: Level, layout: Layout = ROW_MAJOR) -> Cells:
        size = self[index].itemsize
        packed = level.columns == 1 and not layout.column_digits and self._has_vectors(index, 8 * size)
        return Cells(index, level, size, packed, layout.row_digits, layout.column_digits)

    def aligned(self) -> bool:
        def whole(end: Plain | Quantized, index: int) -> bool:
            if isinstance(end, Plain):
                size = end.values.itemsize
                steps = (step * size for _, step in end.scattered)
                return self._has_vectors(index, 8 * size) and math.gcd(16, *steps) == 16
            return (
                self._alignment(index) > 0
                if end.variant.record
                else self._has_vectors(index, end.variant.bits)
            )

        return self.size[2] % self.chunk == 0 and all(whole(end, index) for index, end in self._ends())

    def _ends(self) -> Iterator[tuple[int, Plain | Quantized]]:
        source = self.job.source
        yield from enumerate(source.tensors.values() if isinstance(source, Produced) else [source])
        yield self._sink, self.job.sink

    def _merged_size(self) -> Triple:
        """Many short matrices fill tiles better as one tall one, where nothing tells them apart."""
        matrices, rows, columns = size = self.job.size
        if isinstance(self.job.routing, Slots | BlockTable):  # their kernels part each row's number again
            return 1, matrices * rows, columns
        statistics = (r for v in self.job.variants if v.quantizer for r in v.quantizer.statistics)
        if (
            matrices == 1
            or isinstance(self.job.routing, ValidRows)
            or any(level.rows != level.matrices for variant in self.job.variants for level in variant.levels)
            or any(reduce.ordered and reduce.level.matrices == ALL for reduce in statistics)
            or any(
                end.scattered if isinstance(end, Plain) else any(x.row_digits for x in end.layouts)
                for _, end in self._ends()
            )
        ):
            return size
        placed = enumerate(zip(self._levels(), self.all, strict=True))
        by_row = [(i, o) for i, (level, o) in placed if o and level.matrices != ALL]
        if rows > 1 and any(o.strides[0] != rows * o.strides[1] for _, o in by_row):
            return size
        for i, o in by_row if rows == 1 else ():
            self.all[i] = replace(o, strides=(0, o.strides[0], o.strides[2]))
        return 1, matrices * rows, columns

    def _levels(self) -> Iterable[Level]:
        for end in (self.job.source, self.job.sink):
            if isinstance(end, Produced):
                levels = {declared.name: declared.level for declared in end.producer.inputs}
                yield from (levels[name] for name in (*end.tensors, *end.given))
            else:
                yield ELEMENT
            if isinstance(end, Quantized):
                yield from (field.level for field in end.variant.separate_fields)
        yield from (self.job.variants[-1].arguments[name].level for name in self.job.given)

    def _passed(self, index: int, level: Level) -> Cells | ByValue:
        return self.cells(index, level) if self.all[index] else ByValue(index)

    def _values(self, plain: Plain, index: int) -> Values:
        if not plain.scattered:
            return Values(index, plain.dtype)
        offsets = self.add(Operand((1, 0, 0), 8))
        self.offsets[offsets] = plain
        return Values(index, plain.dtype, offsets)

    def _end(self, end: Plain | Quantized, first: int) -> Values | Storage:
        if isinstance(end, Plain):
            return self._values(end, first)
        variant = end.variant
        own = zip(variant.separate_fields, end.layouts, strict=True)
        cells = {f: self.cells(first + 1 + i, f.level, layout) for i, (f, layout) in enumerate(own)}
        unit = variant.row_bytes(self.size[2]) if variant.record else self.chunk * variant.bits // 8
        alignment = math.gcd(unit, self._alignment(first)) if self.aligned() else 1
        return Storage(variant, first, tuple(map(cells.get, variant.fields)), alignment)

    def _alignment(self, index: int) -> int:
        """In bytes, of every row of an operand; 0 if rows are not contiguous."""
        operand = self[index]
        *above, column = operand.strides
        steps = (stride * operand.itemsize for stride in (*above, operand.outer))
        return math.gcd(16, operand.address, *steps) if column == 1 else 0

    def _has_vectors(self, index: int, bits: int) -> bool:
        return self.size[2] % self.chunk == 0 and self._alignment(index) >= math.gcd(
            16, self.chunk * bits // 8
        )
