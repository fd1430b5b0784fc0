"""The skeleton: every kernel moves one tile from a source to a sink. Schemes plug in at either end."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qgen.runtime.triton.device.dense import load_dense, load_values, store_dense, store_values
from qgen.runtime.triton.device.formats import decode, encode, round_to
from qgen.runtime.triton.device.records import load_placed, store_records
from qgen.runtime.triton.device.tile import load_cells, store_cells


@triton.jit
def load_part(tile: tl.tuple, INDEX: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The source's codes for index 0, and else a field."""
    PART: tl.constexpr = PLAN.source.parts[INDEX]
    if PART.kind == "cells":
        return load_cells(tile, PART, PLAN)
    elif PART.kind == "dense":
        return load_dense(tile, PART, PLAN)
    else:
        return load_placed(tile, PLAN.source.records, PART, PLAN)


@triton.jit
def store_parts(tile: tl.tuple, results: tl.tuple, PLAN: tl.constexpr) -> None:
    if PLAN.sink.records is not None:
        store_records(tile, PLAN.sink.records, results, PLAN)
    else:
        store_dense(tile, PLAN.sink.parts[0], whole_tile(results[0], PLAN), PLAN)
    for i in tl.static_range(1, len(PLAN.sink.parts)):
        if PLAN.sink.parts[i].kind == "cells":
            store_cells(tile, PLAN.sink.parts[i], results[i], PLAN)


@triton.jit
def whole_tile(v: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(v, (PLAN.element.shape[0], PLAN.element.shape[1], PLAN.chunk))


@triton.jit
def divided(n: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and the remainder. `divisor` is (value, multiplier, shift)."""
    whole = (n.to(tl.uint32).to(tl.uint64) * divisor[1].to(tl.uint64) >> divisor[2].to(tl.uint64)).to(
        tl.int32
    )
    return whole, n - whole * divisor[0]


@triton.jit
def move_tile(
    operands: tl.tuple,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    tiles_down: tl.tuple,
    tiles_across: tl.tuple,
    DEQUANTIZE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    index = tl.num_programs(0) - 1 - tl.program_id(0) if PLAN.backwards else tl.program_id(0)
    index, across = divided(index, tiles_across)
    matrix, down = divided(index, tiles_down)
    INDEX: tl.constexpr = tl.int64 if PLAN.wide else tl.int32
    tile = (
        operands,
        strides,
        matrix,
        down.to(INDEX) * PLAN.rows,
        across.to(INDEX) * PLAN.columns,
        rows,
        columns,
    )
    if PLAN.dependent_launch:
        gdc_wait()
        gdc_launch_dependents()

    if PLAN.source.kind == "values":
        x = decode(load_values(tile, PLAN.source, PLAN), PLAN.dtype.format, PLAN)
    else:
        x = whole_tile(DEQUANTIZE(tile, PLAN), PLAN)

    if PLAN.sink.kind == "values":
        store_values(tile, PLAN.sink, encode(x, PLAN.dtype, PLAN), PLAN)
    else:
        if PLAN.source.kind != "values":
            x = round_to(x, PLAN.dtype, PLAN)
        results = QUANTIZE(x, tile, PLAN)
        if not PLAN.gathers:
            store_parts(tile, results, PLAN)
