"""A kernel as the compile-time facts that the Triton skeleton reads."""

import itertools
import math

from qgen.dsl.formats import Cast, Format, f32_bits
from qgen.dsl.levels import ALL, ELEMENT, Level
from qgen.dsl.records import CODES, Piece
from qgen.runtime import placement
from qgen.runtime.devices import capability
from qgen.runtime.dtypes import VALUE_FORMATS, is_signed_integer
from qgen.runtime.kernel import ByValue, Cells, Emit, InTile, Kernel, Storage, Values
from qgen.runtime.layouts import multiple
from qgen.runtime.reference.arithmetic import IDENTITY
from qgen.runtime.scheme import Reduce
from qgen.runtime.tiling import Axis, ceil_log2
from qgen.runtime.triton.device.static import Static
from qgen.runtime.triton.facts import cast_facts


def plan(kernel: Kernel, runs_on: str | None, dependent_launch: bool) -> Static:
    """`runs_on` is the architecture to compile for, or None for the interpreter."""
    facts, tiling, sink = _Facts(kernel), kernel.tiling, kernel.sink
    quantizer = sink.variant.quantizer if isinstance(sink, Storage) else None
    oldest = min(capability(runs_on), capability(kernel.arch))
    return Static(
        schemes=tuple(variant.key for variant in kernel.variants),
        interpreted=runs_on is None,
        ptx=oldest >= 80,
        fp8=oldest >= 90,  # Triton's casts round twice on sm89
        dependent_launch=dependent_launch,
        **{name: getattr(kernel, name) for name in ("aligned", "vector", "wide", "gathers", "backwards")},
        chunk=tiling.chunk,
        rows=tiling.rows.extent,
        columns=tiling.columns.extent,
        down=_axis(tiling.rows, 1),
        across=_axis(tiling.columns, tiling.chunk),
        element=facts.level(ELEMENT),
        dtype=cast_facts(Cast.to(VALUE_FORMATS[kernel.dtype])),
        source=facts.end(kernel.source),
        sink=facts.end(sink),
        given=tuple(map(facts.given, kernel.given)),
        statistics=tuple(map(facts.statistic, kernel.statistics, quantizer.statistics if quantizer else ())),
    )


def _axis(axis: Axis, unit: int) -> Static:
    """Counted in units, with the innermost gap first."""
    gaps, inner = [], {"inner_bits": 0, "inner_extent": 1}
    for bits, extent in reversed(axis.gaps):
        gaps.append(Static(slots=(1 << bits) // unit, extent=extent // unit, **inner))
        inner = {"inner_bits": bits - ceil_log2(unit), "inner_extent": extent // unit}
    return Static(gaps=tuple(gaps), **inner)


class _Facts:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.tiling = kernel, kernel.tiling

    def shape(self, level: Level) -> tuple[int, int, int]:
        """That of a level's values: 1 along each axis on which a tile lies within one cell."""
        rows, columns, chunk = self.tiling.rows, self.tiling.columns, self.tiling.chunk
        return (
            1 << rows.bits if level.rows % rows.extent else 1,
            (1 << columns.bits) // chunk if level.columns % columns.extent else 1,
            chunk if level.columns == 1 else 1,
        )

    def level(self, level: Level) -> Static:
        return Static(
            matrices=level.matrices, rows=level.rows, columns=level.columns, shape=self.shape(level)
        )

    def cells(self, cells: Cells, format: Format | None = None) -> Static:
        return Static(
            kind="cells",
            operand=cells.operand,
            level=self.level(cells.level),
            packed=cells.packed,
            bits=format.bits if format else 32,
            extends_sign=format is not None
            and is_signed_integer(format)
            and format.bits < 8 * cells.itemsize,
            row_digits=cells.row_digits,
            column_digits=cells.column_digits,
            down=multiple(cells.row_digits),
            across=multiple(cells.column_digits),
        )

    def given(self, given: Cells | ByValue | None) -> Static:
        if isinstance(given, Cells):
            return self.cells(given)
        return Static(kind="number", operand=given.operand) if given else Static(kind="absent")

    def statistic(self, use: InTile | Emit | Cells | None, reduce: Reduce) -> Static:
        match use:
            case InTile():
                return self._in_tile(use, reduce)
            case Emit():
                within, patch, to = (
                    self._in_tile(use.within, reduce),
                    self.level(use.patch),
                    self.cells(use.to),
                )
                return Static(kind="emit", ordered=reduce.ordered, within=within, patch=patch, to=to)
            case Cells():
                return Static(kind="fetch", ordered=reduce.ordered, cells=self.cells(use))
        return Static(kind="skip")

    def _in_tile(self, use: InTile, reduce: Reduce) -> Static:
        shape, folds, in_chunk = list(self.shape(reduce.over)), [], ceil_log2(self.tiling.chunk)
        for axis, bits in (
            (2, min(use.column_bits, in_chunk)),
            (1, use.column_bits - in_chunk),
            (0, use.row_bits),
        ):
            if bits > 0 and shape[axis] > 1:
                outer, inner = math.prod(shape[: axis + 1]) >> bits, math.prod(shape[axis + 1 :])
                shape[axis] = 1 if (whole := shape[axis] == 1 << bits) else shape[axis]
                folds.append(
                    Static(axis=axis, bits=bits, whole=whole, outer=outer, inner=inner, shape=tuple(shape))
                )
        # A plain tensor reads as zero where it ends, which changes no magnitude.
        padded = (
            reduce.of_input
            and isinstance(self.kernel.source, Values)
            and reduce.statistic in ("amax", "peak")
        )
        identity = f32_bits(IDENTITY[reduce.statistic])
        return Static(
            kind="in tile",
            over=self.level(reduce.over),
            folds=tuple(folds),
            masked=not padded,
            identity=identity,
        )

    def end(self, end: Values | Storage) -> Static:
        if isinstance(end, Values):
            vector = 16 // self.kernel.dtype.itemsize if self.kernel.aligned else 1
            return Static(kind="values", operand=end.operand, offsets=end.offsets, offset_multiple=vector)
        variant, count = end.variant, 8 // math.gcd(end.variant.bits, 8)
        dense = Static(
            kind="dense", operand=end.operand, bits=variant.bits, count=count, size=count * variant.bits // 8
        )
        parts = [self._placed(end, CODES) if variant.record else dense]
        for field, cells in zip(variant.fields, end.fields, strict=True):
            parts.append(self.cells(cells, field.format) if cells else self._placed(end, field.name))
        return Static(
            kind="quantized", parts=tuple(parts), records=self._records(end) if variant.record else None
        )

    def _placed(self, end: Storage, source: str) -> Static:
        assert end.variant.record is not None
        return Static(
            kind="placed", pieces=tuple(self._piece(end, p) for p in end.variant.record.pieces_of(source))
        )

    def _run(self, piece: Piece) -> placement.Run | None:
        """A run of several values must lie in the slots as it does in the row."""
        run = placement.byte_run(piece)
        if run is None or run.count == 1:
            return run
        gapless = min(
            [1 << self.tiling.columns.bits, *(extent & -extent for _, extent in self.tiling.columns.gaps)]
        )
        return run if piece.source == CODES and run.count * run.step <= gapless else None

    def _piece(self, end: Storage, piece: Piece) -> Static:
        sources = [CODES, *(field.name for field in end.variant.fields)]
        source, run = sources.index(piece.source), self._run(piece)
        level = end.variant.fields[source - 1].level if source else ELEMENT
        assert level.columns != ALL
        return Static(
            source=source,
            level=self.level(level),
            low=piece.low,
            width=piece.width,
            count=len(piece.positions),
            slots=1 << ceil_log2(len(piece.positions)),
            touched=max(at % 8 + piece.width + 7 for at in piece.positions) // 8,
            segments=tuple(Static(**vars(segment)) for segment in placement.segments(piece.positions)),
            run=Static(**vars(run)) if run else None,
        )

    def _records(self, end: Storage) -> Static:
        record = end.variant.record
        assert record is not None
        runs = [piece for piece in record.pieces if self._run(piece)]
        filled = {(at + bit) // 8 for piece in runs for at in piece.positions for bit in range(piece.width)}
        stretches = [
            list(g) for done, g in itertools.groupby(range(record.size), filled.__contains__) if not done
        ]
        count = -(-self.tiling.columns.extent // record.span)
        return Static(
            operand=end.operand,
            span=record.span,
            size=record.size,
            count=count,
            slots=1 << ceil_log2(count),
            runs=tuple(self._piece(end, piece) for piece in runs),
            others=tuple(self._piece(end, piece) for piece in record.pieces if piece not in runs),
            other_bytes=tuple((stretch[0], stretch[-1] + 1) for stretch in stretches),
        )
