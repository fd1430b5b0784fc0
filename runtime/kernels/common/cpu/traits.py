"""Operands as the C++ types of storage.hpp, and their tensors as its `Memory`."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from qgen.dsl.ir.cxx import format_type, instance, level_type
from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field
from qgen.dsl.ir.records import CODES, Piece, Record
from qgen.runtime.core.dtypes import VALUE_FORMATS, field_dtype, is_signed_integer
from qgen.runtime.core.layouts import Digits
from qgen.runtime.core.operand import Array, Operand, Plain, Quantized
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Variant

ITEMS = {1: "u8", 2: "u16", 4: "int"}
MOST_RUNS = 32
"""A piece with more is listed instead, which compiles faster."""
TILE = 2048
"""About so many columns keep a tile's arrays in the nearest cache."""


class Memory(NamedTuple):
    pointer: int
    offsets: int
    matrix: int
    row: int
    column: int


def generated(owner: Variant | Producer) -> tuple[Path, str]:
    """The header with its arithmetic, and the struct's name."""
    if isinstance(owner, Producer):
        return owner.folder / "kernels.hpp", f"producer_{owner.digest}::Arithmetic"
    return owner.scheme.folder / "kernels.hpp", f"scheme_{owner.scheme.digest}::Arithmetic{owner.suffix}"


def values(index: int, dtype: torch.dtype) -> str:
    return instance("Values", index, format_type(VALUE_FORMATS[dtype]), ITEMS[dtype.itemsize])


def codebook(index: int, book: Field) -> str:
    item, level = ITEMS[field_dtype(book.format).itemsize], level_type(book.level)
    return instance("Codebook", index, level, item, format_type(book.format), book.level.entries)


def reading(first: int, operand: Operand) -> str:
    """What loads a row of its values, still rotated."""
    if isinstance(operand, Plain):
        return values(first, operand.dtype)
    return instance("Decoded", generated(operand.variant)[1], storage(first, operand))


def storage(first: int, operand: Quantized, keeps_static: bool = False) -> str:
    variant, record = operand.variant, operand.variant.record
    separate = dict(zip(variant.separate_fields, enumerate(operand.layouts, first + 1), strict=True))

    def of_field(field: Field) -> str:
        level, format = level_type(field.level), field.format
        if record and field not in separate:
            return instance("InRecord", level, record.span, record.size, _placed(record, field.name))
        (index, layout), item = separate[field], ITEMS[field_dtype(format).itemsize]
        if field == variant.codebook:
            return codebook(index, field)
        if keeps_static and field.level.matrices == ALL:
            return "Kept"
        digits = map(_digits, (layout.row_digits, layout.column_digits))
        return instance("Cells", index, level, item, format.bits, is_signed_integer(format), *digits)

    codes = instance("Dense", variant.bits)
    if record:
        codes = instance("Records", record.span, record.size, _placed(record, CODES))
    return instance("Storage", first, codes, *map(of_field, variant.fields))


def _digits(digits: Digits) -> str:
    return instance("List", *(instance("Digit", *digit) for digit in digits))


def _placed(record: Record, source: str) -> str:
    pieces = record.pieces_of(source)
    own = (text for number, piece in enumerate(pieces) for text in _piece(piece, number == 0))
    return instance("Placed", len(pieces[0].positions), *own)


def _piece(piece: Piece, alone: bool) -> list[str]:
    if piece.base == 3:
        return [instance("Trits", piece.bytes.start, piece.bytes.stop, *piece.positions)]
    if len(runs := list(_runs(piece.positions))) > MOST_RUNS:
        return [instance("Listed", alone, piece.low, piece.width, *piece.positions)]
    return [instance("Run", alone, piece.low, piece.width, *run) for run in runs]


def _runs(positions: tuple[int, ...]) -> Iterator[tuple[int, int, int, int]]:
    """The first value, the count, the first bit and the step of each evenly spaced stretch."""
    first = 0
    while first < len(positions):
        steps = (after - before for before, after in itertools.pairwise(positions[first:]))
        step, alike = next(itertools.groupby(steps), (8, ()))
        count = 1 + len(list(alike))
        yield first, count, positions[first], step
        first += count


def span(*ends: object) -> int:
    """A tile's codes are whole bytes and records if it has a multiple of so many columns."""
    records = (end.variant.record for end in ends if isinstance(end, Quantized))
    return math.lcm(8, *(record.span for record in records if record))


def tile_columns(*ends: object, unit: int = 1, least: int = TILE) -> int:
    """The fewest that hold whole cells of every level that has a width, doubled up to `least`."""
    levels = (level for end in ends if isinstance(end, Quantized) for level in end.variant.levels)
    columns = math.lcm(unit, span(*ends), *(level.columns for level in levels if level.columns != ALL))
    while 2 * columns <= least:
        columns *= 2
    return columns


def memory(tensor: torch.Tensor, array: Array) -> Memory:
    matrix, row, column = array.strides
    column = tensor.stride(-1) * array.pitch_items if array.pitch_items else column
    return Memory(
        tensor.data_ptr(), 0, matrix * array.itemsize, row * array.itemsize, column * array.itemsize
    )


def matrix_offsets(plain: object) -> torch.Tensor | None:
    """In bytes, where no one stride steps through the matrices."""
    if not (isinstance(plain, Plain) and plain.scattered):
        return None
    return plain.matrix_offsets(torch.device("cpu")).flatten() * plain.values.itemsize
