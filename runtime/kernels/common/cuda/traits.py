"""A tile reader as C++ types, and its arguments as the host fills them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from qgen.dsl.ir.cxx import instance, level_type
from qgen.dsl.ir.levels import ELEMENT, Level
from qgen.dsl.ir.records import CODES
from qgen.runtime.core.dtypes import is_signed_integer
from qgen.runtime.core.operand import Array
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple
from qgen.runtime.kernels.common import placement
from qgen.runtime.kernels.common.reader import Cells, Storage, Tiled, Values
from qgen.runtime.kernels.common.tiling import divisor

FOLDER = Path(__file__).parent
FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
INTEGERS = {4: "int", 8: "i64"}


def _list(name: str, rows: Iterable[Iterable[int]]) -> str:
    return instance("List", *(instance(name, *row) for row in rows))


def cells_type(cells: Cells) -> str:
    digits = [_list("Digit", each) for each in (cells.row_digits, cells.column_digits)]
    own = digits if cells.column_digits or cells.row_digits else []
    return instance("Cells", cells.array, level_type(cells.level), cells.itemsize, cells.packed, *own)


def values_type(values: Values) -> str:
    return instance("Values", values.array, FORMATS[values.dtype], values.offsets or -1)


def scheme_type(variant: Variant) -> str:
    return f"scheme_{variant.scheme.digest}::Arithmetic{variant.suffix}"


def storage_type(storage: Storage, chunk: int) -> str:
    variant, fields = storage.variant, []
    for field, cells in zip(variant.fields, storage.fields, strict=True):
        if cells is None:
            fields.append(_placed(storage, field.name, field.level, chunk))
        elif field == variant.codebook:
            fields.append(instance("Entries", cells_type(cells)))
        elif field.format.bits < 8 * cells.itemsize:
            fields.append(
                instance("Narrow", cells_type(cells), field.format.bits, is_signed_integer(field.format))
            )
        else:
            fields.append(cells_type(cells))
    if variant.record is None:
        return instance("Dense", storage.array, variant.bits, instance("List", *fields))
    shape, codes = (
        (variant.record.span, variant.record.size, storage.alignment),
        _placed(storage, CODES, ELEMENT, chunk),
    )
    return instance("Records", storage.array, *shape, codes, instance("List", *fields))


def _placed(storage: Storage, source: str, level: Level, chunk: int) -> str:
    record, pieces = storage.variant.record, []
    assert record is not None
    for piece in record.pieces_of(source):
        segments = (
            instance("Segment", each.start, each.base, *(instance("Term", *term) for term in each.terms))
            for each in reversed(placement.segments(piece.positions))
        )
        if piece.base == 3:
            pieces.append("\n        " + instance("Trits", piece.bytes.start, piece.bytes.stop, *segments))
            continue
        found = placement.pattern(piece, chunk - 1 if level.columns == 1 else 0)
        assert found is not None
        unit = placement.load_unit(found, record, storage.alignment)
        shape = piece.low, piece.width, found.lead, found.extent, found.max_shift, unit
        pieces.append("\n        " + instance("Piece", *shape, *segments))
    return instance("Placed", level_type(level), *pieces)


def input_type(input: Values | Storage, chunk: int, rounding: torch.dtype = torch.float32) -> str:
    if isinstance(input, Values):
        return values_type(input)
    return instance("Decoded", scheme_type(input.variant), storage_type(input, chunk), FORMATS[rounding])


def _routing(tiled: Tiled) -> str:
    if (routing := tiled.routing) is None:
        return "Direct"
    indices = [instance("Indices", index, INTEGERS[tiled.arrays[index]]) for index in routing.indices]
    if routing.kind == "valid rows":
        return instance("ValidRows", *indices, routing.skips_tiles)
    if routing.kind == "members":
        return instance("Members", len(routing.routed), routing.capacity)
    routed = sum(1 << index for index in routing.routed)
    return instance("Slots" if routing.kind == "slots" else "BlockTable", bin(routed), *indices)


def has_partial_warps(tiled: Tiled) -> bool:
    """Whether a launch may leave out the warps that would lie past the end of a row."""
    return tiled.tiling.rows.bits == 0 and not tiled.tiling.columns.gaps


def traits(name: str, tiled: Tiled, unroll: int, types: dict[str, str], **flags: bool) -> str:
    """What `Tile` takes, for threads that hold so many chunks each. `types` include the `Input`."""
    tiling = tiled.tiling
    usual = {"aligned": tiled.aligned, "partial_warps": has_partial_warps(tiled)}
    flags = usual | {"backwards": False, "one_matrix": False} | flags
    types = {
        "Index": "u64" if tiled.wide else "u32",
        "RowGaps": _list("Gap", tiling.rows.gaps),
        "ColumnGaps": _list("Gap", tiling.columns.gaps),
        "Routing": _routing(tiled),
    } | types
    usings = "".join(f"  using {alias} = {each};\n" for alias, each in types.items())
    return f"""struct {name} {{
  static constexpr int arrays = {len(tiled.arrays)}, pointers = {pointer_count(tiled)};
  static constexpr int chunk = {tiling.chunk}, unroll = {unroll};
  static constexpr int threads = {tiling.slots // tiling.chunk // unroll};
  static constexpr int tile_rows = {tiling.rows.extent}, tile_columns = {tiling.columns.extent};
  static constexpr int column_bits = {tiling.columns.bits};
  static constexpr bool {", ".join(f"{flag} = {str(value).lower()}" for flag, value in flags.items())};
{usings}}};
"""


def pointer_count(tiled: Tiled) -> int:
    """With one for each member of a list."""
    return len(tiled.arrays) + (len(tiled.routing.routed) * tiled.routing.capacity if tiled.routing else 0)


def generated_headers(*ends: object) -> list[Path]:
    return [end.variant.scheme.folder / "kernels.cuh" for end in ends if isinstance(end, Storage)]


def describe(sizes: Any, arrays: Sequence[Array | None], size: Triple) -> None:
    """Fills a `qg::Sizes` for a single tile."""
    sizes.rows, sizes.columns = size[1:]
    sizes.tiles_across = sizes.tiles_down = sizes.matrices = divisor(1)
    for strides, array in zip(sizes.strides, arrays, strict=True):
        if array:
            steps = (step * array.itemsize for step in (*array.strides, array.outer))
            strides.matrix, strides.row, strides.column, strides.outer = steps
