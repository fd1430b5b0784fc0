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
from qgen.runtime.kernel import Cells, Computed, Emit, InTile, Kernel, Passed, Storage, Values
from qgen.runtime.scheme import Reduce, Variant

SKELETON = (
    "many", "arithmetic", "bytes", "formats", "routing", "tile", "cells", "values",
    "statistics", "division", "storage", "producing", "kernel",
)  # fmt: skip
FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
INTEGERS = {4: "int", 8: "i64"}

Shaped = tuple[Kernel, int]
"""A kernel, and how many chunks each of its threads holds."""


@functools.cache
def header(name: str) -> str:
    return (resources.files("qgen.runtime.cuda") / "include" / f"{name}.cuh").read_text(encoding="utf-8")


def preamble(kernel: Kernel) -> str:
    """What differs from one GPU to another."""
    return ("#define QG_SOFTWARE_CASTS\n\n" if capability(kernel.arch) < 89 else "") + header("hardware")


def body(launched: int, *shaped: Shaped) -> str:
    """One kernel, or two that share a launch, for blocks of so many threads."""
    return (
        f"{definitions(*shaped)}\n{_entry([kernel for kernel, _ in shaped], threads(*shaped[0]), launched)}"
    )


def definitions(*shaped: Shaped) -> str:
    """The skeleton, the generated structs, and `Plan0` and so on for the kernels."""
    kernels = [kernel for kernel, _ in shaped]
    folders = [k.source.producer.folder for k in kernels if isinstance(k.source, Computed)]
    folders += [variant.scheme.folder for kernel in kernels for variant in kernel.variants]
    generated = [(folder / "kernels.cuh").read_text(encoding="utf-8") for folder in dict.fromkeys(folders)]
    plans = [_Plan(*each, number).text() for number, each in enumerate(shaped)]
    return "\n".join([*map(header, SKELETON), *generated, *plans])


def arguments(kernel: Kernel) -> int:
    """How many pointers and numbers it takes."""
    return len(kernel.operands) + (
        len(kernel.routing.routed) * kernel.routing.capacity if kernel.routing else 0
    )


def _entry(kernels: list[Kernel], size: int, launched: int) -> str:
    members = [f"qg::Argument operands{n}[{arguments(kernel)}];" for n, kernel in enumerate(kernels)]
    members += [f"qg::Sizes<{len(kernel.operands)}> sizes{n};" for n, kernel in enumerate(kernels)]
    runs = [f"qg::run<qg::Plan{n}>(launch.operands{n}, launch.sizes{n}, {{}});" for n in range(len(kernels))]
    lines = [runs[0].format("blockIdx.x")]
    if len(kernels) > 1:
        lines = [
            "const qg::u64 share = qg::u64(blockIdx.x) * launch.sizes1.share;",
            "const qg::u32 others = share >> 32;",
            f"if ((share + launch.sizes1.share) >> 32 == others) {runs[0].format('blockIdx.x - others')}",
            f"else {runs[1].format('others')}",
        ]
    resident, newline = min(shapes.resident_blocks(kernel, size, launched) for kernel in kernels), "\n  "
    return f"""struct Launch {{
  {newline.join(members)}
}};

extern "C" __global__ void __launch_bounds__({launched}, {resident})
{kernels[0].name}(const __grid_constant__ Launch launch) {{
  {newline.join(lines)}
}}
"""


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


def _values(values: Values) -> str:
    return _type("Values", values.operand, FORMATS[values.dtype], values.offsets or -1)


def _given(given: Passed) -> str:
    if isinstance(given, Values):
        return _values(given)
    if isinstance(given, Cells):
        return _type("InMemory", _cells(given))
    return _type("ByValue", given.operand) if given else "Absent"


def _routing(kernel: Kernel) -> str:
    if (routing := kernel.routing) is None:
        return "Direct"
    indices = [_type("Indices", index, INTEGERS[kernel.operands[index]]) for index in routing.indices]
    if routing.kind == "valid rows":
        return _type("ValidRows", *indices, kernel.skips_tiles)
    if routing.kind == "members":
        return _type("Members", len(routing.routed), routing.capacity)
    routed = sum(1 << index for index in routing.routed)
    return _type("Slots" if routing.kind == "slots" else "BlockTable", bin(routed), *indices)


def _nested(name: str, *parts: str) -> str:
    return _type(name, ",".join(f"\n      {part}" for part in parts))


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
    def __init__(self, kernel: Kernel, unroll: int, number: int) -> None:
        self.kernel, self.unroll, self.number = kernel, unroll, number
        self.pieces: list[str] = []

    def text(self) -> str:
        kernel, tiling, size = self.kernel, self.kernel.tiling, threads(self.kernel, self.unroll)
        source, sink = self._source(), self._sink()
        plain = isinstance(kernel.source, Values) and kernel.source.offsets is None and not kernel.routing
        flags = {
            "aligned": kernel.aligned,
            "partial_warps": has_partial_warps(kernel),
            "backwards": kernel.backwards,
            "reads_ahead": plain and (kernel.follows_own or kernel.gathers),
            "follows_pass": kernel.follows_own,
        }
        return f"""namespace qg {{
{"".join(self.pieces)}
struct Plan{self.number} {{
  using Index = {"u64" if kernel.wide else "u32"};
  static constexpr int operands = {len(kernel.operands)};
  static constexpr int chunk = {tiling.chunk}, unroll = {self.unroll}, threads = {size};
  static constexpr int tile_rows = {tiling.rows.extent}, tile_columns = {tiling.columns.extent};
  static constexpr int column_bits = {tiling.columns.bits};
  static constexpr bool {", ".join(f"{name} = {str(value).lower()}" for name, value in flags.items())};
  using RowGaps = {_list("Gap", tiling.rows.gaps)};
  using ColumnGaps = {_list("Gap", tiling.columns.gaps)};
  using Routing = {_routing(kernel)};
  using Source = {source};
  using Sink = {sink};
}};

}}  // namespace qg
"""

    def _source(self) -> str:
        source = self.kernel.source
        if isinstance(source, Values):
            return _values(source)
        if isinstance(source, Computed):
            return self._produced(source)
        rounding = FORMATS[self.kernel.dtype] if isinstance(self.kernel.sink, Storage) else "F32"
        return _type("Decoded", _scheme(source.variant), self._storage(source), rounding)

    def _produced(self, source: Computed) -> str:
        kernel, producer = self.kernel, source.producer
        return _nested(
            "Produced",
            f"producer_{producer.digest}::Arithmetic",
            FORMATS[kernel.dtype],
            _type("List", *map(_given, source.inputs)),
            _type("List", *map(_statistic, kernel.statistics, producer.statistics)),
            _given(source.written) if source.written and not kernel.gathers else "Nowhere",
        )

    def _sink(self) -> str:
        kernel, sink = self.kernel, self.kernel.sink
        if isinstance(sink, Values):
            return _values(sink)
        assert sink.variant.quantizer is not None
        uses = kernel.statistics[kernel.produced :]
        return _nested(
            "Encoded",
            _scheme(sink.variant),
            "Nowhere" if kernel.gathers else self._storage(sink),
            FORMATS[kernel.dtype],
            _type("List", *map(_given, kernel.given)),
            _type("List", *map(_statistic, uses, sink.variant.quantizer.statistics)),
        )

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
            names.append(f"Piece{self.number}_{len(self.pieces)}")
            self.pieces.append(f"""
struct {names[-1]} {{
  static constexpr int low = {piece.low}, width = {piece.width}, lead = {found.lead}, extent = {found.extent};
  static constexpr int max_shift = {found.max_shift};
  static constexpr int unit = {placement.load_unit(found, record, storage.alignment)};
  QG_CONST static int position(int i) {{ return {_position(piece)}; }}
}};
""")
        return _type("Placed", _level(level), *names)
