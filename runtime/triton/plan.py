"""A kernel as the compile-time facts that the Triton skeleton reads."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import triton.language as tl

from qgen.dsl.formats import Cast, Format, f32_bits
from qgen.dsl.levels import ALL, ELEMENT, Level
from qgen.dsl.records import CODES, Piece
from qgen.runtime import placement
from qgen.runtime.devices import capability
from qgen.runtime.dtypes import VALUE_FORMATS, is_signed_integer
from qgen.runtime.kernel import Cells, Computed, Emit, InTile, Kernel, Passed, Storage, Values
from qgen.runtime.layouts import multiple
from qgen.runtime.reference.arithmetic import IDENTITY
from qgen.runtime.scheme import Reduce
from qgen.runtime.tiling import Axis, ceil_log2
from qgen.runtime.triton import shapes
from qgen.runtime.triton.device.static import Static
from qgen.runtime.triton.facts import cast_facts

WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}


def plan(kernel: Kernel, runs_on: str | None, dependent_launch: bool, for_matmul: bool = False) -> Static:
    """`runs_on` is the architecture to compile for, or None for the interpreter."""
    facts, tiling, sink = _Facts(kernel, for_matmul), kernel.tiling, kernel.sink
    quantizer = sink.variant.quantizer if isinstance(sink, Storage) else None
    oldest = min(capability(runs_on), capability(kernel.arch))
    shared: dict[str, Any] = {
        name: getattr(kernel, name) for name in ("aligned", "wide", "gathers", "backwards")
    } | {
        "interpreted": runs_on is None,
        "ptx": oldest >= 80,
        "fp8": oldest >= 90,  # Triton's casts round twice on sm89
        "chunk": tiling.chunk,
        "rows": tiling.rows.extent,
        "columns": tiling.columns.extent,
        "down": _axis(tiling.rows, 1),
        "across": _axis(tiling.columns, tiling.chunk),
        "slots": tiling.slots,
        "element": facts.level(ELEMENT),
        "runs": facts.level(ELEMENT, facts.run),
        "dtype": cast_facts(Cast.to(VALUE_FORMATS[kernel.dtype])),
        "routing": _routing(kernel),
    }
    source, uses = kernel.source, kernel.statistics[kernel.produced :]
    tensors = source.tensors if isinstance(source, Computed) else [source] * isinstance(source, Values)
    early = [] if shared["routing"].masks_source or kernel.follows_own else tensors
    return Static(
        **shared,
        schemes=tuple(variant.key for variant in kernel.variants),
        dependent_launch=dependent_launch,
        early_tiles=shapes.PREFETCHED // tiling.slots,
        prefetched=tuple(facts.end(t, False) for t in early if isinstance(t, Values) and t.offsets is None),
        copies=isinstance(source, Values) and isinstance(sink, Values) and source.dtype == sink.dtype,
        source=facts.produced(source, shared) if isinstance(source, Computed) else facts.end(source, False),
        sink=facts.end(sink, stores=True),
        given=tuple(map(facts.given, kernel.given)),
        statistics=tuple(map(facts.statistic, uses, quantizer.statistics if quantizer else ())),
    )


def _routing(kernel: Kernel) -> Static:
    routing = kernel.routing
    kind = routing.kind if routing else "direct"
    return Static(
        kind=kind,
        indices=routing.indices if routing else (),
        routed=tuple(routing is not None and i in routing.routed for i in range(len(kernel.operands))),
        capacity=routing.capacity if routing else 0,
        is_paged=kind in ("slots", "block table"),
        masks_source=kind in ("valid rows", "block table"),
        masks_sink=kind in ("valid rows", "slots"),
        skips_tiles=kind == "valid rows" and kernel.skips_tiles,
    )


def _axis(axis: Axis, unit: int) -> Static:
    """Counted in units, with the innermost gap first."""
    gaps, inner = [], {"inner_bits": 0, "inner_extent": 1}
    for bits, extent in reversed(axis.gaps):
        gaps.append(Static(slots=(1 << bits) // unit, extent=extent // unit, **inner))
        inner = {"inner_bits": bits - ceil_log2(unit), "inner_extent": extent // unit}
    return Static(gaps=tuple(gaps), **inner)


def _bytes_of(pieces: Iterable[Piece]) -> set[int]:
    return {(at + bit) // 8 for piece in pieces for at in piece.positions for bit in range(piece.width)}


def _stretches(places: set[int]) -> tuple[tuple[int, int], ...]:
    """The start and end of each run of neighbours."""
    starts, ends = (sorted(at for at in places if at + step not in places) for step in (-1, 1))
    return tuple((start, last + 1) for start, last in zip(starts, ends, strict=True))


def _word(size: int) -> dict[str, object]:
    return {"word": WORDS[size], "word_bits": 8 * size}


class _Facts:
    def __init__(self, kernel: Kernel, for_matmul: bool) -> None:
        """In a matmul the tensor cores decide which thread holds what, so runs gain nothing."""
        self.for_matmul = for_matmul
        self.kernel, self.tiling, self.run = (
            kernel,
            kernel.tiling,
            kernel.tiling.chunk if for_matmul else shapes.run(kernel),
        )

    def shape(self, level: Level) -> tuple[int, int, int]:
        """That of a level's values: 1 along each axis on which a tile lies within one cell."""
        rows, columns, chunk = self.tiling.rows, self.tiling.columns, self.tiling.chunk
        return (
            1 << rows.bits if level.rows % rows.extent else 1,
            (1 << columns.bits) // chunk if level.columns % columns.extent else 1,
            chunk if level.columns == 1 else 1,
        )

    def level(self, level: Level, run: int = 0) -> Static:
        """With `run`, its places are the first of each so many slots."""
        extents = {"matrices": level.matrices, "rows": level.rows, "columns": level.columns}
        return Static(**extents, shape=self.shape(level), run=run)

    def stored(self, level: Level) -> Static:
        """A value that differs from chunk to chunk is loaded for each run, and stored with its first."""
        _, chunks, elements = self.shape(level)
        return self.level(level, self.run if chunks > 1 and elements == 1 and not self.for_matmul else 0)

    def cells(self, cells: Cells, format: Format | None = None) -> Static:
        """With `format`, those of a field."""
        return Static(
            kind="cells",
            operand=cells.operand,
            level=self.stored(cells.level) if format else self.level(cells.level),
            packed=cells.packed,
            stays=cells.level.matrices == ALL and _routing(self.kernel).is_paged,  # a cache's own are given
            bits=format.bits if format else 32,
            extends_sign=format is not None
            and is_signed_integer(format)
            and format.bits < 8 * cells.itemsize,
            row_digits=cells.row_digits,
            column_digits=cells.column_digits,
            down=multiple(cells.row_digits),
            across=multiple(cells.column_digits),
        )

    def produced(self, source: Computed, shared: dict[str, Any]) -> Static:
        """A producer has a plan of its own, for its inputs and its statistics."""
        uses = zip(self.kernel.statistics, source.producer.statistics, strict=False)
        statistics = tuple(self.statistic(use, reduce, in_order=False) for use, reduce in uses)
        written = None if self.kernel.gathers else source.written
        return Static(
            kind="produced",
            producer=source.producer.key,
            plan=Static(**shared, given=tuple(map(self.given, source.inputs)), statistics=statistics),
            written=self._values(written, stores=True) if isinstance(written, Values) else None,
        )

    def given(self, given: Passed) -> Static:
        if isinstance(given, Values):
            return self._values(given, stores=False)
        if isinstance(given, Cells):
            return self.cells(given)
        return Static(kind="number", operand=given.operand) if given else Static(kind="absent")

    def statistic(self, use: InTile | Emit | Cells | None, reduce: Reduce, in_order: bool = True) -> Static:
        match use:
            case InTile():
                return self._in_tile(use, reduce, in_order)
            case Emit():
                within, patch, to = (
                    self._in_tile(use.within, reduce, in_order),
                    self.level(use.patch),
                    self.cells(use.to),
                )
                return Static(kind="emit", ordered=reduce.ordered, within=within, patch=patch, to=to)
            case Cells():
                return Static(kind="fetch", ordered=reduce.ordered, cells=self.cells(use))
        return Static(kind="skip")

    def _in_tile(self, use: InTile, reduce: Reduce, in_order: bool) -> Static:
        shape, folds, in_chunk = list(self.shape(reduce.over)), [], ceil_log2(self.tiling.chunk)
        for axis, bits in (
            (2, min(use.column_bits, in_chunk)),
            (1, use.column_bits - in_chunk),
            (0, use.row_bits),
        ):
            if bits > 0 and shape[axis] > 1:
                outer, inner = math.prod(shape[: axis + 1]) >> bits, math.prod(shape[axis + 1 :])
                shape[axis] = 1 if (whole := shape[axis] == 1 << bits) else shape[axis]
                sizes = {"outer": outer, "inner": inner, "tree": (outer, *[2] * bits, inner)}
                folds.append(Static(axis=axis, bits=bits, whole=whole, shape=tuple(shape), **sizes))
        # A plain tensor reads as zero where it ends, which changes no magnitude.
        padded = (
            reduce.of_input
            and isinstance(self.kernel.source, Values)
            and reduce.statistic in ("amax", "peak")
        )
        rounded = reduce.of_input and not isinstance(self.kernel.source, Computed)
        step = functools.partial(
            Static,
            kind="in tile",
            in_order=in_order,
            identity=f32_bits(IDENTITY[reduce.statistic]),
            spare_bits=23 - VALUE_FORMATS[self.kernel.dtype].mantissa if rounded else 0,
        )
        over = self.level(reduce.over)
        if padded or not (self.kernel.aligned and reduce.over == ELEMENT and use.column_bits >= in_chunk > 0):
            return step(over=over, folds=tuple(folds), masked=not padded, in_chunks=None)
        chunks = Static(matrices=1, rows=1, columns=1, shape=folds[0].shape, run=0)
        in_chunks = step(over=over, folds=tuple(folds[:1]), masked=False)
        return step(over=chunks, folds=tuple(folds[1:]), masked=True, in_chunks=in_chunks)

    def _values(self, values: Values, stores: bool) -> Static:
        size, aligned = values.dtype.itemsize, self.kernel.aligned
        vector = min(self.run, 16 // size)
        paired = aligned and size == 2 and vector > 1 and not stores
        return Static(
            kind="values",
            operand=values.operand,
            cast=cast_facts(Cast.to(VALUE_FORMATS[values.dtype])),
            offsets=values.offsets,
            offset_multiple=16 // size if aligned else 1,
            bits=8 * size,
            vectors=self.run // vector,
            items=vector // 2 if paired else vector,
            paired=paired,
        )

    def _dense(self, end: Storage) -> Static:
        bits = end.variant.bits
        word = 1 if bits == 8 else math.gcd(4, end.alignment, self.run * bits // 8)
        count = 8 * word // math.gcd(bits, 8 * word)
        size = count * bits // (8 * word)
        return Static(kind="dense", operand=end.operand, bits=bits, count=count, size=size, **_word(word))

    def end(self, end: Values | Storage, stores: bool) -> Static:
        if isinstance(end, Values):
            return self._values(end, stores)
        variant = end.variant
        parts = [self._placed(end, CODES) if variant.record else self._dense(end)]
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

    def _run(self, end: Storage, piece: Piece) -> placement.Run | None:
        """A run of several values must lie in the slots as it does in the row."""
        assert end.variant.record is not None
        columns = self.tiling.columns
        gapless = min([1 << columns.bits, *(extent & -extent for _, extent in columns.gaps)])
        runs = placement.runs(piece, math.gcd(end.alignment, end.variant.record.size))
        return next((r for r in runs if r.count * r.step <= (gapless if piece.source == CODES else 1)), None)

    def _piece(self, end: Storage, piece: Piece) -> Static:
        sources = [CODES, *(field.name for field in end.variant.fields)]
        source, run = sources.index(piece.source), self._run(end, piece)
        level = end.variant.fields[source - 1].level if source else ELEMENT
        assert level.columns != ALL
        return Static(
            source=source,
            level=self.level(level),
            low=piece.low,
            width=piece.width,
            count=len(piece.positions),
            slots=1 << ceil_log2(len(piece.positions)),
            held=self.stored(level),
            load=self._load(end, piece, level),
            segments=tuple(Static(**vars(segment)) for segment in placement.segments(piece.positions)),
            run=Static(**vars(run) | _word(run.word)) if run else None,
        )

    def _load(self, end: Storage, piece: Piece, level: Level) -> Static:
        assert end.variant.record is not None
        count = self.run if level == ELEMENT else 1
        while not ((found := placement.pattern(piece, count - 1)) and found.max_shift + found.extent <= 64):
            count //= 2
        word = min(4, placement.load_unit(found, end.variant.record, end.alignment))
        return Static(
            level=self.level(level, count) if level == ELEMENT else self.stored(level),
            lead=found.lead,
            extent=found.extent,
            shifts=found.max_shift > 0,
            words=-(-(found.max_shift + found.extent) // (8 * word)),
            **_word(word),
        )

    def _records(self, end: Storage) -> Static:
        record = end.variant.record
        assert record is not None
        runs = [piece for piece in record.pieces if self._run(end, piece)]
        filled, touched = (_bytes_of(pieces) for pieces in (runs, record.pieces))
        count = -(-self.tiling.columns.extent // record.span)
        return Static(
            operand=end.operand,
            span=record.span,
            size=record.size,
            count=count,
            slots=1 << ceil_log2(count),
            runs=tuple(self._piece(end, piece) for piece in runs),
            others=tuple(self._piece(end, piece) for piece in record.pieces if piece not in runs),
            other_bytes=_stretches(touched - filled),
            blank_bytes=_stretches(set(range(record.size)) - touched),
        )
