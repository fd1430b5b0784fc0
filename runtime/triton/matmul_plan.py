"""A product and its tiles as the compile-time facts that the matmul skeleton reads."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import triton.language as tl

from qgen.dsl.formats import BF16, F16, F32, Cast, FloatFormat, Format
from qgen.dsl.levels import ALL
from qgen.runtime.devices import capability
from qgen.runtime.dtypes import VALUE_FORMATS
from qgen.runtime.kernel import Kernel, Storage
from qgen.runtime.matmul.method import E4M3, E4M3_FNUZ, E5M2, INT8, Method, Side, holds_as_is, unit_code
from qgen.runtime.matmul.product import Grouping
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.tiling import Axis, Tiling, ceil_log2
from qgen.runtime.triton.device.static import Static
from qgen.runtime.triton.facts import cast_facts, format_facts
from qgen.runtime.triton.plan import plan

DTYPES: dict[Format, Any] = {
    F32: tl.float32,
    BF16: tl.bfloat16,
    F16: tl.float16,
    INT8: tl.int8,
    E4M3: tl.float8e4nv,
    E5M2: tl.float8e5,
    E4M3_FNUZ: tl.float8e4b8,
}
BAND = 8


@dataclass(frozen=True)
class Matmul:
    """All that is fixed when a matmul kernel is compiled."""

    a: Kernel
    b: Kernel
    """Each as its dequantizer would read it."""
    method: Method
    tiles: Tiles
    stage: str
    """It is "whole"; or where K is split, "split" and then "join"."""
    ragged: bool
    out_dtype: torch.dtype
    out_aligned: bool
    bias_dtype: torch.dtype | None
    sums_size: int
    """That of an item of the given sums; 0 without them."""
    grouping: Grouping | None


def is_direct(kernel: Kernel, side: Side) -> bool:
    """Whether the operand lies in memory as the tensor cores take it."""
    source = kernel.source
    return (
        holds_as_is(source.variant, side)
        if isinstance(source, Storage)
        else VALUE_FORMATS[kernel.dtype] == side.format
    )


def matmul_plan(matmul: Matmul, runs_on: str | None, dependent_launch: bool) -> Static:
    method, tiles = matmul.method, matmul.tiles
    a = _side(matmul.a, method.a, tiles.rows, tiles.depth, not tiles.swapped, runs_on)
    b = _side(matmul.b, method.b, tiles.columns, tiles.depth, tiles.swapped, runs_on)
    return Static(
        **(asdict(matmul.grouping) if matmul.grouping else {}),
        left=b if tiles.swapped else a,
        right=a if tiles.swapped else b,
        swapped=tiles.swapped,
        depth=tiles.depth,
        band=BAND,
        stage=matmul.stage,
        ragged=matmul.ragged,
        promotes=method.promotes,
        finds_sums=(method.a.corrects or method.b.corrects) and not matmul.sums_size,
        has_sums=bool(matmul.sums_size),
        sum_dtype=tl.int32 if method.a.format == INT8 else tl.float32,
        precision="tf32x3" if method.a.format == F32 and capability(runs_on) else "ieee",
        dependent_launch=dependent_launch,
        bias=format_facts(VALUE_FORMATS[matmul.bias_dtype]) if matmul.bias_dtype else None,
        out=result_facts(matmul.out_dtype, matmul.out_aligned, runs_on),
    )


def result_facts(dtype: torch.dtype, aligned: bool, runs_on: str | None) -> Static:
    format = VALUE_FORMATS[dtype]
    return Static(
        interpreted=runs_on is None,
        ptx=False,
        fp8=False,
        aligned=aligned,
        dtype=cast_facts(Cast.to(format)),
        native=DTYPES[format],
    )


def _reading(kernel: Kernel, rows: int, depth: int, chunk: int) -> Kernel:
    return replace(kernel, tiling=Tiling(Axis(ceil_log2(rows)), Axis(ceil_log2(depth)), chunk))


def _side(kernel: Kernel, side: Side, rows: int, depth: int, is_left: bool, runs_on: str | None) -> Static:
    source, scaled = kernel.source, side.mode in ("codes", "block scaled")
    own = source.variant.formats[0] if isinstance(source, Storage) else VALUE_FORMATS[kernel.dtype]
    dtype = tl.float32 if runs_on is None and side.format != INT8 else DTYPES.get(side.format, tl.uint8)
    direct = is_direct(kernel, side) and (runs_on is not None or side.format in (INT8, F32))
    facts = {
        "mode": side.mode,
        "rows": rows,
        "is_left": is_left,
        "plan": plan(_reading(kernel, rows, depth, kernel.tiling.chunk), runs_on, False, for_matmul=True),
        "own": format_facts(own),
        "cast": cast_facts(Cast.to(side.format)),
        "dtype": dtype,
        "direct": direct,
        "item": dtype if direct else tl.int32 if own.bits == 32 else tl.int16,
        "packing": max(1, 8 // own.bits),
        "corrects": side.corrects,
        "normalizes": side.normalizes,
        "scales_steps": side.mode == "codes" and side.group != ALL,
        "scales_total": scaled and (side.group == ALL or side.mode == "block scaled"),
    }
    return Static(**facts, **(_scales(kernel, side, rows, depth, runs_on) if scaled else {}))


def _scales(kernel: Kernel, side: Side, rows: int, depth: int, runs_on: str | None) -> dict[str, Any]:
    """The scheme's own decoding gives a scale, once the code is one and the offset zero."""
    source = kernel.source
    assert isinstance(source, Storage) and source.variant.linear is not None
    variant, offset = source.variant, source.variant.linear.offset
    parts = {field.name: (1 + place, field) for place, field in enumerate(variant.fields)}
    constants, facts = {0: unit_code(variant)}, {"offset": offset, "offset_part": None}
    first_column = plan(_reading(kernel, rows, 1, 1), runs_on, False, for_matmul=True)
    if isinstance(offset, str):
        part, field = parts[offset]
        constants[part] = 0
        facts = {
            "offset": 0,
            "offset_part": part,
            "offset_format": format_facts(field.format),
            "offsets": first_column,
        }
    if side.mode == "block scaled":
        [(part, field)] = [each for each in parts.values() if each[1].level.columns != ALL]
        constants[part] = [field.format.value(code) for code in range(256)].index(1)
        assert isinstance(side.format, FloatFormat)
        facts |= {
            "name": tl.constexpr(f"e{side.format.exponent}m{side.format.mantissa}"),
            "group": side.group,
            "blocks": plan(_reading(kernel, rows, depth, side.group), runs_on, False, for_matmul=True),
            "scale_part": part,
            "scale_dtype": DTYPES.get(field.format, tl.uint8),
        }
    held = first_column.source.parts
    replaced = tuple(
        Static(kind="constant", bits=constants[i]) if i in constants else part for i, part in enumerate(held)
    )
    return facts | {"scales": first_column.but(source=first_column.source.but(parts=replaced))}
