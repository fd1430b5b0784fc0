"""The tile reader as data: all that is fixed when a kernel that reads an operand is compiled."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from qgen.dsl.ir.levels import ALL, ELEMENT, Level
from qgen.runtime.core.layouts import ROW_MAJOR, Digits, Layout
from qgen.runtime.core.operand import Array, Operand, Plain, Quantized
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple
from qgen.runtime.kernels.common.tiling import Axis, Tiling, ceil_log2


@dataclass(frozen=True)
class Cells:
    """An array with a value for each cell of a level."""

    array: int
    level: Level
    itemsize: int
    packed: bool = False
    """A chunk's values are neighbours, and aligned."""
    row_digits: Digits = ()
    column_digits: Digits = ()


@dataclass(frozen=True)
class Values:
    """A plain tensor. `offsets` is the array that lists where its matrices start, if a stride cannot."""

    array: int
    dtype: torch.dtype
    offsets: int | None = None


@dataclass(frozen=True)
class Storage:
    """A quantized tensor. A field that lies in the records has no cells of its own."""

    variant: Variant
    array: int
    fields: tuple[Cells | None, ...]
    alignment: int
    """In bytes, of its rows of codes."""


@dataclass(frozen=True)
class Routing:
    """How rows are found or masked on the device. Each backend's `routing` says what each kind means."""

    kind: Literal["valid rows", "slots", "block table", "pages", "members", "gathered"]
    indices: tuple[int, ...]
    """The arrays that it reads."""
    routed: tuple[int, ...] = ()
    """Those that lie in the cache, or in the list."""
    capacity: int = 0
    """The longest list, or the tokens of a page."""
    skips_tiles: bool = False
    """A tile with no valid row may stop at once, unless it is a matrix's first."""


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """How a kernel's threads are spread over its arrays."""

    tiling: Tiling
    routing: Routing | None = None
    arrays: tuple[int, ...]
    """The item size of each; 0 for a number."""
    dtype: torch.dtype
    """That of the values that it reads."""
    aligned: bool
    """Rows are contiguous and are made of whole, aligned vectors."""
    wide: bool
    """Row and column numbers or strides need 64 bits."""
    arch: str | None


@dataclass(frozen=True, kw_only=True)
class TileReader(Tiled):
    input: Values | Storage


def common_chunk(operands: Iterable[Operand]) -> int:
    """The longest run along a row that crosses no boundary of a cell or a record."""
    variants = [each.variant for each in operands if isinstance(each, Quantized)]
    extents = [level.columns for variant in variants for level in variant.levels if level.columns != 1]
    return math.gcd(1 << 15, *extents, *(variant.record.span for variant in variants if variant.record))


class Arrays:
    """A kernel's arrays by number, with their strides and alignment. Those made while it runs come last."""

    def __init__(
        self,
        arrays: Sequence[Array | None],
        levels: Sequence[Level] | None,
        operands: dict[int, Operand],
        size: Triple,
        chunk: int,
    ) -> None:
        """`operands` are by their first array. With each array's level, matrices may be merged."""
        self.all, self.operands, self.size, self.chunk = list(arrays), operands, size, chunk
        self.offsets: dict[int, Plain] = {}
        """The arrays that list where a scattered tensor's matrices start."""
        self.merged = size[0] > 1 and levels is not None and self._merge(levels)
        if self.merged:
            self.size = 1, size[0] * size[1], size[2]
        if chunk > 16 and not self.aligned:  # a shorter chunk may still be whole
            self.chunk = 16

    def __getitem__(self, index: int) -> Array:
        array = self.all[index]
        assert array is not None
        return array

    def add(self, array: Array) -> int:
        self.all.append(array)
        return len(self.all) - 1

    @property
    def itemsizes(self) -> tuple[int, ...]:
        return tuple(array.itemsize if array else 0 for array in self.all)

    @property
    def aligned(self) -> bool:
        return self.size[2] % self.chunk == 0 and all(map(self._is_whole, self.operands))

    def is_wide(self, rows: int) -> bool:
        widths = (x.row_bytes(self.size[2]) for x in self.operands.values() if isinstance(x, Quantized))
        spans = (max(array.strides[1:]) * array.itemsize // 2 for array in self.all if array)
        return max(rows, self.size[2], *widths, *spans) >= 1 << 30

    def cells(self, index: int, level: Level, layout: Layout = ROW_MAJOR) -> Cells:
        size = self[index].itemsize
        packed = level.columns == 1 and not layout.column_digits and self._has_vectors(index, 8 * size)
        return Cells(index, level, size, packed, layout.row_digits, layout.column_digits)

    def placed(self, first: int) -> Values | Storage:
        """The operand that starts at this array."""
        operand = self.operands[first]
        if isinstance(operand, Plain):
            if not operand.scattered:
                return Values(first, operand.dtype)
            self.offsets[offsets := self.add(Array((1, 0, 0), 8))] = operand
            return Values(first, operand.dtype, offsets)
        variant = operand.variant
        own = zip(variant.separate_fields, operand.layouts, strict=True)
        cells = {f: self.cells(first + 1 + i, f.level, layout) for i, (f, layout) in enumerate(own)}
        unit = variant.row_bytes(self.size[2]) if variant.record else self.chunk * variant.bits // 8
        alignment = math.gcd(unit, self._alignment(first)) if self.aligned else 1
        return Storage(variant, first, tuple(map(cells.get, variant.fields)), alignment)

    def _merge(self, levels: Sequence[Level]) -> bool:
        """Many short matrices fill tiles better as one tall one, where nothing tells them apart."""
        rows = self.size[1]
        for x in self.operands.values():
            if x.scattered if isinstance(x, Plain) else any(layout.row_digits for layout in x.layouts):
                return False
            own = (*x.variant.levels, *levels_of(x)) if isinstance(x, Quantized) else ()
            if any(level.rows != level.matrices for level in own):
                return False
        placed = enumerate(zip(levels, self.all, strict=True))
        by_row = [(i, array) for i, (level, array) in placed if array and level.matrices != ALL]
        if any(levels[i].rows == ALL and array.strides[0] for i, array in by_row):
            return False
        by_row = [(i, array) for i, array in by_row if levels[i].rows != ALL]
        if rows > 1:
            return all(array.strides[0] == rows * array.strides[1] for _, array in by_row)
        for i, array in by_row:
            self.all[i] = replace(array, strides=(0, array.strides[0], array.strides[2]))
        return True

    def _is_whole(self, first: int) -> bool:
        operand = self.operands[first]
        if isinstance(operand, Plain):
            steps = (step * operand.values.itemsize for _, step in operand.scattered)
            return self._has_vectors(first, 8 * operand.values.itemsize) and math.gcd(16, *steps) == 16
        return (
            self._alignment(first) > 0
            if operand.variant.record
            else self._has_vectors(first, operand.variant.bits)
        )

    def _alignment(self, index: int) -> int:
        """In bytes, of every row of an array; 0 if rows are not contiguous."""
        array = self[index]
        *above, column = array.strides
        steps = (stride * array.itemsize for stride in (*above, array.outer))
        return math.gcd(16, array.address, *steps) if column == 1 else 0

    def _has_vectors(self, index: int, bits: int) -> bool:
        wanted = math.gcd(16, self.chunk * bits // 8)
        return self.size[2] % self.chunk == 0 and self._alignment(index) >= wanted


def levels_of(operand: Operand) -> list[Level]:
    """That of each of its arrays."""
    fields = operand.variant.separate_fields if isinstance(operand, Quantized) else ()
    return [ELEMENT, *(field.level for field in fields)]


def read(operand: Operand, size: Triple, arch: str | None, merge: bool) -> tuple[TileReader, Arrays]:
    """For a kernel that reads one operand. Its tile is one chunk, until the kernel gives it a shape."""
    levels, chunk = levels_of(operand) if merge else None, min(16, common_chunk([operand]))
    arrays = Arrays(operand.arrays, levels, {0: operand}, size, chunk)
    reader = TileReader(
        input=arrays.placed(0),
        tiling=Tiling(Axis(0), Axis(ceil_log2(chunk)), chunk),
        arrays=arrays.itemsizes,
        dtype=operand.dtype if isinstance(operand, Plain) else torch.float32,
        aligned=arrays.aligned,
        wide=arrays.is_wide(arrays.size[1]),
        arch=arch,
    )
    return reader, arrays


def column_major(arrays: Sequence[Array | None]) -> list[tuple[int, int]]:
    """The number of each array whose pitch `Sizes` may give, and its bytes for each element of that."""
    return [
        (i, each.pitch_items * each.itemsize) for i, each in enumerate(arrays) if each and each.pitch_items
    ]
