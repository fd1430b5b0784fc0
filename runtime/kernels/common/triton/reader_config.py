"""A tile reader as a constexpr config, and the types of its arguments."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import triton.language as tl

from qgen.dsl.ir.formats import Cast, Format
from qgen.dsl.ir.levels import ALL, ELEMENT, Level
from qgen.dsl.ir.records import CODES, Piece
from qgen.runtime.core.archs import features
from qgen.runtime.core.dtypes import VALUE_FORMATS, is_signed_integer
from qgen.runtime.core.layouts import multiple
from qgen.runtime.core.operand import Array
from qgen.runtime.jit.triton_program import I32, Scalar, pointer
from qgen.runtime.kernels.common import placement
from qgen.runtime.kernels.common.reader import Cells, Storage, Tiled, TileReader, Values
from qgen.runtime.kernels.common.tiling import Axis, ceil_log2
from qgen.runtime.kernels.common.triton.arguments import Strides
from qgen.runtime.kernels.common.triton.constexpr import Config
from qgen.runtime.kernels.common.triton.format_config import cast_config

WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}


def reader_config(reader: TileReader, target: str | None) -> Config:
    """For a kernel in which the tensor cores decide which thread holds what, so that runs gain nothing."""
    spelling = Spelling(reader, reader.tiling.chunk, by_runs=False)
    scheme = reader.input.variant.key if isinstance(reader.input, Storage) else None
    return Config(**spelling.tile(target), scheme=scheme, input=spelling.end(reader.input, stores=False))


def generated(end: object, name: str) -> Any:
    return end.variant.function("triton_kernels", name) if isinstance(end, Storage) else None


def array_types(
    tiled: Tiled, ends: Iterable[object]
) -> tuple[tuple[Scalar, ...], tuple[Strides, ...], Scalar]:
    """Of the arrays, of their strides and of the number of columns."""
    index, chunk, alignments = "i64" if tiled.wide else "i32", tiled.tiling.chunk, {}
    for end in ends:
        if isinstance(end, Storage):
            alignments[end.array] = end.alignment
        elif isinstance(end, Values) and tiled.aligned:
            alignments[end.array] = math.gcd(16, chunk * end.dtype.itemsize)
        for cells in end.fields if isinstance(end, Storage) else [end]:
            if isinstance(cells, Cells) and cells.packed:
                alignments[cells.array] = math.gcd(16, chunk * cells.itemsize)
    arrays = tuple(
        pointer(size, alignments.get(i, 1)) if size else I32 for i, size in enumerate(tiled.arrays)
    )
    items = (array.multiple // (size or 1) for array, size in zip(arrays, tiled.arrays, strict=True))
    strides = tuple(
        Strides(Scalar("i64", n), Scalar(index, n), Scalar(index), Scalar("i64", n)) for n in items
    )
    return arrays, strides, Scalar(index, chunk if tiled.aligned else 1)


def array_strides(arrays: Sequence[Array | None]) -> Callable[[Sequence[int]], tuple[Strides, ...]]:
    """Their values, for the pitches of `Sizes`."""
    own = tuple(Strides(*each.strides, each.outer) if each else Strides(0, 0, 0, 0) for each in arrays)
    pitched = [(i, each.pitch_items) for i, each in enumerate(arrays) if each and each.pitch_items]

    def at(pitches: Sequence[int]) -> tuple[Strides, ...]:
        found = list(own)
        for (i, items), pitch in zip(pitched, pitches, strict=False):
            found[i] = Strides(own[i].matrix, own[i].row, pitch * items, own[i].outer)
        return tuple(found)

    return at


def _routing(kernel: Tiled) -> Config:
    routing = kernel.routing
    kind = routing.kind if routing else "direct"
    return Config(
        kind=kind,
        indices=routing.indices if routing else (),
        routed=tuple(routing is not None and i in routing.routed for i in range(len(kernel.arrays))),
        capacity=routing.capacity if routing else 0,
        is_paged=kind in ("slots", "block table"),
        masks_input=kind in ("valid rows", "block table"),
        masks_output=kind in ("valid rows", "slots"),
        skips_tiles=routing is not None and routing.skips_tiles,
    )


def _axis(axis: Axis, unit: int) -> Config:
    """Counted in units, with the innermost gap first."""
    gaps, inner = [], {"inner_bits": 0, "inner_extent": 1}
    for bits, extent in reversed(axis.gaps):
        gaps.append(Config(slots=(1 << bits) // unit, extent=extent // unit, **inner))
        inner = {"inner_bits": bits - ceil_log2(unit), "inner_extent": extent // unit}
    return Config(gaps=tuple(gaps), **inner)


def _bytes_of(pieces: Sequence[Piece]) -> set[int]:
    ternary = {byte for piece in pieces if piece.base == 3 for byte in piece.bytes}
    binary = (piece for piece in pieces if piece.base == 2)
    return ternary | {
        (at + bit) // 8 for piece in binary for at in piece.positions for bit in range(piece.width)
    }


def _stretches(places: set[int]) -> tuple[tuple[int, int], ...]:
    """The start and end of each run of neighbours."""
    starts, ends = (sorted(at for at in places if at + step not in places) for step in (-1, 1))
    return tuple((start, last + 1) for start, last in zip(starts, ends, strict=True))


def _word(size: int) -> dict[str, object]:
    return {"word": WORDS[size], "word_bits": 8 * size}


class Spelling:
    def __init__(self, kernel: Tiled, run: int, by_runs: bool = True) -> None:
        """Each thread holds a `run` of neighbouring elements."""
        self.kernel, self.tiling, self.run, self.by_runs = kernel, kernel.tiling, run, by_runs

    def tile(self, target: str | None) -> dict[str, Any]:
        """What every config has. `target` is None for the interpreter."""
        kernel, tiling, both = self.kernel, self.tiling, (features(target), features(self.kernel.arch))
        return {
            "aligned": kernel.aligned,
            "wide": kernel.wide,
            "interpreted": target is None,
            "ptx": all(each.ptx for each in both),
            "fp8": all(each.triton_fp8_casts for each in both),
            "chunk": tiling.chunk,
            "rows": tiling.rows.extent,
            "columns": tiling.columns.extent,
            "down": _axis(tiling.rows, 1),
            "across": _axis(tiling.columns, tiling.chunk),
            "slots": tiling.slots,
            "element": self.level(ELEMENT),
            "runs": self.level(ELEMENT, self.run),
            "dtype": cast_config(Cast.to(VALUE_FORMATS[kernel.dtype])),
            "routing": _routing(kernel),
        }

    def shape(self, level: Level) -> tuple[int, int, int]:
        """That of a level's values: 1 along each axis on which a tile lies within one cell."""
        rows, columns, chunk = self.tiling.rows, self.tiling.columns, self.tiling.chunk
        return (
            1 << rows.bits if level.rows % rows.extent else 1,
            (1 << columns.bits) // chunk if level.columns % columns.extent else 1,
            chunk if level.columns == 1 else 1,
        )

    def level(self, level: Level, run: int = 0) -> Config:
        """With `run`, its places are the first of each so many slots."""
        extents = {"matrices": level.matrices, "rows": level.rows, "columns": level.columns}
        return Config(**extents, shape=self.shape(level), run=run)

    def stored(self, level: Level) -> Config:
        """A value that differs from chunk to chunk is loaded for each run, and stored with its first."""
        _, chunks, elements = self.shape(level)
        return self.level(level, self.run if chunks > 1 and elements == 1 and self.by_runs else 0)

    def cells(self, cells: Cells, format: Format | None = None) -> Config:
        """With `format`, those of a field."""
        return Config(
            kind="cells",
            array=cells.array,
            level=self.stored(cells.level) if format else self.level(cells.level),
            packed=cells.packed,
            # A cache's own are given, and the host copies a codebook.
            stays=cells.level.entries > 1 or (cells.level.matrices == ALL and _routing(self.kernel).is_paged),
            bits=format.bits if format else 32,
            extends_sign=format is not None
            and is_signed_integer(format)
            and format.bits < 8 * cells.itemsize,
            row_digits=cells.row_digits,
            column_digits=cells.column_digits,
            down=multiple(cells.row_digits),
            across=multiple(cells.column_digits),
        )

    def values(self, values: Values, stores: bool) -> Config:
        size, aligned = values.dtype.itemsize, self.kernel.aligned
        vector = min(self.run, 16 // size)
        paired = aligned and size == 2 and vector > 1 and not stores
        return Config(
            kind="values",
            array=values.array,
            cast=cast_config(Cast.to(VALUE_FORMATS[values.dtype])),
            offsets=values.offsets,
            offset_multiple=16 // size if aligned else 1,
            bits=8 * size,
            vectors=self.run // vector,
            items=vector // 2 if paired else vector,
            paired=paired,
        )

    def _dense(self, end: Storage) -> Config:
        bits = end.variant.bits
        word = 1 if bits == 8 else math.gcd(4, end.alignment, self.run * bits // 8)
        count = 8 * word // math.gcd(bits, 8 * word)
        size = count * bits // (8 * word)
        return Config(kind="dense", array=end.array, bits=bits, count=count, size=size, **_word(word))

    def end(self, end: Values | Storage, stores: bool) -> Config:
        if isinstance(end, Values):
            return self.values(end, stores)
        variant = end.variant
        parts = [self._placed(end, CODES) if variant.record else self._dense(end)]
        for field, cells in zip(variant.fields, end.fields, strict=True):
            parts.append(self.cells(cells, field.format) if cells else self._placed(end, field.name))
        return Config(
            kind="quantized", parts=tuple(parts), records=self._records(end) if variant.record else None
        )

    def _placed(self, end: Storage, source: str) -> Config:
        assert end.variant.record is not None
        return Config(
            kind="placed", pieces=tuple(self._piece(end, p) for p in end.variant.record.pieces_of(source))
        )

    def _run(self, end: Storage, piece: Piece) -> placement.Run | None:
        """A run of several values must lie in the slots as it does in the row."""
        assert end.variant.record is not None
        columns = self.tiling.columns
        gapless = min([1 << columns.bits, *(extent & -extent for _, extent in columns.gaps)])
        runs = (
            placement.runs(piece, math.gcd(end.alignment, end.variant.record.size)) if piece.base == 2 else ()
        )
        return next((r for r in runs if r.count * r.step <= (gapless if piece.source == CODES else 1)), None)

    def _piece(self, end: Storage, piece: Piece) -> Config:
        sources = [CODES, *(field.name for field in end.variant.fields)]
        source, run = sources.index(piece.source), self._run(end, piece)
        level = end.variant.fields[source - 1].level if source else ELEMENT
        assert level.columns != ALL
        return Config(
            source=source,
            level=self.level(level),
            base=piece.base,
            low=piece.low,
            width=piece.width,
            count=len(piece.positions),
            slots=1 << ceil_log2(len(piece.positions)),
            held=self.stored(level),
            load=self._load(end, piece, level),
            segments=tuple(Config(**vars(segment)) for segment in placement.segments(piece.positions)),
            run=Config(**vars(run) | _word(run.word)) if run else None,
        )

    def _load(self, end: Storage, piece: Piece, level: Level) -> Config:
        assert end.variant.record is not None
        count = self.run if level == ELEMENT else 1
        while not ((found := placement.pattern(piece, count - 1)) and found.max_shift + found.extent <= 64):
            count //= 2
        word = min(4, placement.load_unit(found, end.variant.record, end.alignment))
        return Config(
            level=self.level(level, count) if level == ELEMENT else self.stored(level),
            lead=found.lead,
            extent=found.extent,
            shifts=found.max_shift > 0,
            words=-(-(found.max_shift + found.extent) // (8 * word)),
            **_word(word),
        )

    def _records(self, end: Storage) -> Config:
        record = end.variant.record
        assert record is not None
        runs = [piece for piece in record.pieces if self._run(end, piece)]
        filled, touched = (_bytes_of(pieces) for pieces in (runs, record.pieces))
        count = -(-self.tiling.columns.extent // record.span)
        return Config(
            array=end.array,
            span=record.span,
            size=record.size,
            count=count,
            slots=1 << ceil_log2(count),
            runs=tuple(self._piece(end, piece) for piece in runs),
            others=tuple(self._piece(end, piece) for piece in record.pieces if piece not in runs),
            other_bytes=_stretches(touched - filled),
            blank_bytes=_stretches(set(range(record.size)) - touched),
        )
