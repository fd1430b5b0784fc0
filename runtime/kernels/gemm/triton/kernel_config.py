"""A matmul as the constexpr config that its Triton kernels read."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import triton.language as tl

from qgen.dsl.ir.formats import BF16, F16, F32, Cast, FloatFormat, Format
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.archs import features
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.kernels.common.reader import Storage, TileReader
from qgen.runtime.kernels.common.tiling import Axis, Tiling, ceil_log2
from qgen.runtime.kernels.common.triton.constexpr import Config
from qgen.runtime.kernels.common.triton.format_config import cast_config, format_config
from qgen.runtime.kernels.common.triton.reader_config import reader_config
from qgen.runtime.kernels.gemm.method import E4M3, E4M3_FNUZ, E5M2, INT8, Method, Side, holds_as_is, unit_code
from qgen.runtime.kernels.gemm.problem import GemmConfig, Grouping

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
class GemmKernel:
    """All that is fixed when a matmul kernel is compiled."""

    a: TileReader
    b: TileReader
    method: Method
    config: GemmConfig
    stage: str
    """It is "whole"; or where K is split, "split" and then "join"."""
    ragged: bool
    out_dtype: torch.dtype
    out_aligned: bool
    bias_dtype: torch.dtype | None
    sums_size: int
    """That of an item of the given sums; 0 without them."""
    grouping: Grouping | None


def is_direct(reader: TileReader, side: Side) -> bool:
    """Whether the operand lies in memory as the tensor cores take it."""
    input = reader.input
    return (
        holds_as_is(input.variant, side)
        if isinstance(input, Storage)
        else VALUE_FORMATS[reader.dtype] == side.format
    )


def config_of(kernel: GemmKernel, target: str | None, dependent_launch: bool) -> Config:
    method, config = kernel.method, kernel.config
    a = _side(kernel.a, method.a, config.block_m, config.block_k, not config.swap_ab, target)
    b = _side(kernel.b, method.b, config.block_n, config.block_k, config.swap_ab, target)
    return Config(
        **(asdict(kernel.grouping) if kernel.grouping else {}),
        left=b if config.swap_ab else a,
        right=a if config.swap_ab else b,
        swap_ab=config.swap_ab,
        block_k=config.block_k,
        band=BAND,
        stage=kernel.stage,
        ragged=kernel.ragged,
        promotes=method.promotes,
        finds_sums=(method.a.corrects or method.b.corrects) and not kernel.sums_size,
        has_sums=bool(kernel.sums_size),
        sum_dtype=tl.int32 if method.a.format == INT8 else tl.float32,
        precision="tf32x3" if method.a.format == F32 and features(target).ptx else "ieee",
        dependent_launch=dependent_launch,
        bias=format_config(VALUE_FORMATS[kernel.bias_dtype]) if kernel.bias_dtype else None,
        out=result_config(kernel.out_dtype, kernel.out_aligned, target),
    )


def result_config(dtype: torch.dtype, aligned: bool, target: str | None) -> Config:
    format = VALUE_FORMATS[dtype]
    return Config(
        interpreted=target is None,
        ptx=False,
        fp8=False,
        aligned=aligned,
        dtype=cast_config(Cast.to(format)),
        native=DTYPES[format],
    )


def _reading(reader: TileReader, rows: int, depth: int, chunk: int) -> TileReader:
    return replace(reader, tiling=Tiling(Axis(ceil_log2(rows)), Axis(ceil_log2(depth)), chunk))


def _side(reader: TileReader, side: Side, rows: int, depth: int, is_left: bool, target: str | None) -> Config:
    input, scaled = reader.input, side.mode in ("codes", "block scaled")
    own = input.variant.formats[0] if isinstance(input, Storage) else VALUE_FORMATS[reader.dtype]
    dtype = tl.float32 if target is None and side.format != INT8 else DTYPES.get(side.format, tl.uint8)
    direct = is_direct(reader, side) and (target is not None or side.format in (INT8, F32))
    members = {
        "mode": side.mode,
        "rows": rows,
        "is_left": is_left,
        "config": reader_config(_reading(reader, rows, depth, reader.tiling.chunk), target),
        "own": format_config(own),
        "cast": cast_config(Cast.to(side.format)),
        "dtype": dtype,
        "direct": direct,
        "item": dtype if direct else tl.int32 if own.bits == 32 else tl.int16,
        "packing": max(1, 8 // own.bits),
        "corrects": side.corrects,
        "normalizes": side.normalizes,
        "scales_steps": side.mode == "codes" and side.group != ALL,
        "scales_total": scaled and (side.group == ALL or side.mode == "block scaled"),
    }
    return Config(**members, **(_scales(reader, side, rows, depth, target) if scaled else {}))


def _scales(reader: TileReader, side: Side, rows: int, depth: int, target: str | None) -> dict[str, Any]:
    """The scheme's own decoding gives a scale, once the code is one and the offset zero."""
    input = reader.input
    assert isinstance(input, Storage) and input.variant.linear is not None
    variant, offset = input.variant, input.variant.linear.offset
    parts = {field.name: (1 + place, field) for place, field in enumerate(variant.fields)}
    constants, members = {0: unit_code(variant)}, {"offset": offset, "offset_part": None}
    first_column = reader_config(_reading(reader, rows, 1, 1), target)
    if isinstance(offset, str):
        part, field = parts[offset]
        constants[part] = 0
        members = {
            "offset": 0,
            "offset_part": part,
            "offset_format": format_config(field.format),
            "offsets": first_column,
        }
    if side.mode == "block scaled":
        [(part, field)] = [each for each in parts.values() if each[1].level.columns != ALL]
        constants[part] = [field.format.value(code) for code in range(256)].index(1)
        assert isinstance(side.format, FloatFormat)
        members |= {
            "name": tl.constexpr(f"e{side.format.exponent}m{side.format.mantissa}"),
            "group": side.group,
            "blocks": reader_config(_reading(reader, rows, depth, side.group), target),
            "scale_part": part,
            "scale_dtype": DTYPES.get(field.format, tl.uint8),
        }
    held = first_column.input.parts
    replaced = tuple(
        Config(kind="constant", bits=constants[i]) if i in constants else part for i, part in enumerate(held)
    )
    return members | {"scales": first_column.but(input=first_column.input.but(parts=replaced))}
