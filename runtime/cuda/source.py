"""A kernel as one CUDA file: the skeleton, the schemes' generated structs, and the plan that joins them."""

import functools
from collections.abc import Iterable
from importlib import resources

import torch

from qgen.dsl.levels import ELEMENT, Level
from qgen.dsl.records import CODES, Piece
from qgen.runtime import placement
from qgen.runtime.cuda import shapes
from qgen.runtime.devices import capability
from qgen.runtime.dtypes import is_signed_integer
from qgen.runtime.kernel import ByValue, Cells, Emit, InTile, Kernel, Storage, Values
from qgen.runtime.scheme import Reduce, Variant

SKELETON = (
    "many", "arithmetic", "bytes", "formats", "tile", "cells", "values",
    "statistics", "division", "storage", "kernel",
)  # fmt: skip
FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


@functools.cache
def header(name: str) -> str:
    return (resources.files("qgen.runtime.cuda") / "include" / f"{name}.cuh").read_text(encoding="utf-8")


def preamble(kernel: Kernel) -> str:
    """What differs from one GPU to another."""
    return ("#define QG_SOFTWARE_CASTS\n\n" if capability(kernel.arch) < 89 else "") + header("hardware")


def body(kernel: Kernel, unroll: int) -> str:
    schemes = dict.fromkeys(variant.scheme for variant in kernel.variants)
    generated = [(scheme.folder / "kernels.cuh").read_text(encoding="utf-8") for scheme in schemes]
    return "\n".join([*map(header, SKELETON), *generated, _Plan(kernel, unroll).text()])


def threads(kernel: Kernel, unroll: int) -> int:
    return kernel.tiling.slots // kernel.tiling.chunk // unroll


def has_partial_warps(kernel: Kernel) -> bool:
    """Whether a launch may leave out the warps that would lie past the end of a row."""
    return kernel.tiling.rows.bits == 0 and not kernel.tiling.columns.gaps


def _type(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def _list(name: str, pairs: Iterable[tuple[int, int]]) -> str:
    return _type("List", *(_type(name, *pair) for pair in pairs))


def _level(level: Level) -> str:
    return _type("Level", *(extent or "all" for extent in level.extents))


def _cells(cells: Cells) -> str:
    digits = (
        [_list("Digit", cells.row_digits), _list("Digit", cells.column_digits)]
        if cells.column_digits or cells.row_digits
        else []
    )
    return _type("Cells", cells.operand, _level(cells.level), cells.itemsize, cells.packed, *digits)


def _given(given: Cells | ByValue | None) -> str:
    if isinstance(given, Cells):
        return _type("InMemory", _cells(given))
    return _type("ByValue", given.operand) if given else "Absent"


def _statistic(use: InTile | Emit | Cells | None, reduce: Reduce) -> str:
    match use:
        case InTile():
            return _type("InTile", _level(reduce.over), use.row_bits, use.column_bits)
        case Emit():
            return _type("Emit", _statistic(use.within, reduce), _level(use.patch), _cells(use.to))
        case Cells():
            return _type("Fetch", _cells(use))
    return "Skip"


def _position(piece: Piece) -> str:
    text = ""
    for segment in placement.segments(piece.positions):
        terms = (f" + (i >> {shift} & {(1 << bits) - 1}) * {stride}" for shift, bits, stride in segment.terms)
        formula = f"{segment.base}{''.join(terms)}"
        text = f"i >= {segment.start} ? {formula} : {text}" if text else formula
    return text


def _scheme(variant: Variant) -> str:
    return f"scheme_{variant.scheme.digest}::Arithmetic{variant.suffix}"


class _Plan:
    def __init__(self, kernel: Kernel, unroll: int) -> None:
        self.kernel, self.unroll = kernel, unroll
        self.pieces: list[str] = []

    def text(self) -> str:
        kernel, tiling, size = self.kernel, self.kernel.tiling, threads(self.kernel, self.unroll)
        source, sink = self._source(), self._sink()
        flags = {
            "aligned": kernel.aligned,
            "partial_warps": has_partial_warps(kernel),
            "backwards": kernel.backwards,
            "reads_ahead": kernel.source == Values(0) and (kernel.follows_own or kernel.gathers),
            "follows_pass": kernel.follows_own,
        }
        return f"""namespace qg {{
{"".join(self.pieces)}
struct Plan {{
  using Index = {"u64" if kernel.wide else "u32"};
  static constexpr int operands = {len(kernel.operands)};
  static constexpr int chunk = {tiling.chunk}, unroll = {self.unroll}, threads = {size};
  static constexpr int tile_rows = {tiling.rows.extent}, tile_columns = {tiling.columns.extent};
  static constexpr int column_bits = {tiling.columns.bits};
  static constexpr bool {", ".join(f"{name} = {str(value).lower()}" for name, value in flags.items())};
  using RowGaps = {_list("Gap", tiling.rows.gaps)};
  using ColumnGaps = {_list("Gap", tiling.columns.gaps)};
  using Source = {source};
  using Sink = {sink};
}};

}}  // namespace qg

extern "C" __global__ void __launch_bounds__({size}, {shapes.resident_blocks(kernel, size)})
{kernel.name}(const __grid_constant__ qg::Arguments<qg::Plan::operands> arguments) {{
  qg::run<qg::Plan>(arguments);
}}
"""

    def _source(self) -> str:
        source = self.kernel.source
        if isinstance(source, Values):
            return self._values(source)
        rounding = FORMATS[self.kernel.dtype] if isinstance(self.kernel.sink, Storage) else "F32"
        return _type("Decoded", _scheme(source.variant), self._storage(source), rounding)

    def _sink(self) -> str:
        kernel, sink = self.kernel, self.kernel.sink
        if isinstance(sink, Values):
            return self._values(sink)
        assert sink.variant.quantizer is not None
        parts = [
            _scheme(sink.variant),
            "Nowhere" if kernel.gathers else self._storage(sink),
            FORMATS[kernel.dtype],
            _type("List", *map(_given, kernel.given)),
            _type("List", *map(_statistic, kernel.statistics, sink.variant.quantizer.statistics)),
        ]
        return _type("Encoded", ",".join(f"\n      {part}" for part in parts))

    def _values(self, values: Values) -> str:
        return _type("Values", values.operand, FORMATS[self.kernel.dtype], values.offsets or -1)

    def _storage(self, storage: Storage) -> str:
        variant, fields = storage.variant, []
        for field, cells in zip(variant.fields, storage.fields, strict=True):
            if cells is None:
                fields.append(self._placed(storage, field.name, field.level))
            elif field.format.bits < 8 * cells.itemsize:
                fields.append(
                    _type("Narrow", _cells(cells), field.format.bits, is_signed_integer(field.format))
                )
            else:
                fields.append(_cells(cells))
        if variant.record is None:
            return _type("Dense", storage.operand, variant.bits, _type("List", *fields))
        shape = variant.record.span, variant.record.size, storage.alignment
        return _type(
            "Records", storage.operand, *shape, self._placed(storage, CODES, ELEMENT), _type("List", *fields)
        )

    def _placed(self, storage: Storage, source: str, level: Level) -> str:
        record, names = storage.variant.record, []
        assert record is not None
        for piece in record.pieces_of(source):
            found = placement.pattern(piece, self.kernel.tiling.chunk - 1 if level.columns == 1 else 0)
            assert found is not None
            names.append(f"Piece{len(self.pieces)}")
            self.pieces.append(f"""
struct {names[-1]} {{
  static constexpr int low = {piece.low}, width = {piece.width}, lead = {found.lead}, extent = {found.extent};
  static constexpr int max_shift = {found.max_shift};
  static constexpr int unit = {placement.load_unit(found, record, storage.alignment)};
  QG_CONST static int position(int i) {{ return {_position(piece)}; }}
}};
""")
        return _type("Placed", _level(level), *names)
