"""The skeleton: every kernel moves one tile from a source to a sink. Schemes and producers plug in."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qgen.runtime.triton.device.dense import (
    load_dense,
    load_values,
    prefetch_values,
    store_dense,
    store_values,
)
from qgen.runtime.triton.device.formats import decode, encode, round_to
from qgen.runtime.triton.device.records import load_placed, store_records
from qgen.runtime.triton.device.routing import check_slots, divided, if_read, route
from qgen.runtime.triton.device.tile import load_cells, places, store_cells


@triton.jit
def load_part(tile: tl.tuple, INDEX: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The source's codes for index 0, and else a field."""
    PART: tl.constexpr = PLAN.source.parts[INDEX]
    if PART.kind == "cells":
        return load_cells(tile, PART, PLAN)
    elif PART.kind == "constant":
        return tl.full((1, 1, 1), PART.bits, tl.int32)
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
        if PLAN.sink.parts[i].kind == "cells" and not PLAN.sink.parts[i].stays:
            store_cells(tile, PLAN.sink.parts[i], results[i], PLAN)


@triton.jit
def whole_tile(v: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(v, (PLAN.element.shape[0], PLAN.element.shape[1], PLAN.chunk))


@triton.jit
def load_source(tile: tl.tuple, SOURCE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.source.kind == "values":
        return decode(load_values(tile, PLAN.source, PLAN), PLAN.source.cast.format, PLAN)
    else:
        if PLAN.source.kind == "produced":
            results = SOURCE(tile, PLAN.source.plan)
            x = results[0]
            if PLAN.source.written is not None:
                residual = encode(whole_tile(results[1], PLAN), PLAN.dtype, PLAN)
                store_values(tile, PLAN.source.written, residual, PLAN)
        else:
            x = SOURCE(tile, PLAN)
            if PLAN.sink.kind != "values":
                x = round_to(x, PLAN.dtype, PLAN)
        if PLAN.routing.masks_source:
            row, _, real = places(tile, PLAN.element, PLAN)
            x = tl.where(if_read(real, tile, row, PLAN), x, 0.0)
        return whole_tile(x, PLAN)


@triton.jit
def move(tile: tl.tuple, SOURCE: tl.constexpr, QUANTIZE: tl.constexpr, PLAN: tl.constexpr) -> None:
    if PLAN.copies:
        store_values(tile, PLAN.sink, load_values(tile, PLAN.source, PLAN), PLAN)
    elif PLAN.sink.kind == "values":
        store_values(tile, PLAN.sink, encode(load_source(tile, SOURCE, PLAN), PLAN.sink.cast, PLAN), PLAN)
    else:
        results = QUANTIZE(load_source(tile, SOURCE, PLAN), tile, PLAN)
        if not PLAN.gathers:
            store_parts(tile, results, PLAN)


@triton.jit
def run(
    index: tl.tensor, job: tl.tuple, SOURCE: tl.constexpr, QUANTIZE: tl.constexpr, PLAN: tl.constexpr
) -> None:
    operands, strides, rows, columns, tiles_down, tiles_across, sizes = job
    index, across = divided(index, tiles_across)
    matrix, down = divided(index, tiles_down)
    member = matrix
    if PLAN.routing.kind == "members":
        member, matrix = divided(matrix, sizes[0])
    INDEX: tl.constexpr = tl.int64 if PLAN.wide else tl.int32
    first_row, first_column = down.to(INDEX) * PLAN.rows, across.to(INDEX) * PLAN.columns
    tile = operands, strides, matrix, first_row, first_column, rows, columns, sizes, member
    if PLAN.dependent_launch:
        if tl.program_id(0) < PLAN.early_tiles:
            for i in tl.static_range(len(PLAN.prefetched)):
                prefetch_values(tile, PLAN.prefetched[i], PLAN)
        gdc_wait()
        gdc_launch_dependents()
    if PLAN.routing.kind == "slots":
        check_slots(tile, PLAN)
    if PLAN.routing.skips_tiles:
        if (first_row == 0) | route(tile, first_row, PLAN)[0]:
            move(tile, SOURCE, QUANTIZE, PLAN)
    else:
        move(tile, SOURCE, QUANTIZE, PLAN)


@triton.jit
def move_tile(job: tl.tuple, SOURCE: tl.constexpr, QUANTIZE: tl.constexpr, PLAN: tl.constexpr) -> None:
    """`job` is (operands, strides, rows, columns, tiles down, tiles across, the routing's sizes)."""
    index = tl.num_programs(0) - 1 - tl.program_id(0) if PLAN.backwards else tl.program_id(0)
    run(index, job, SOURCE, QUANTIZE, PLAN)


@triton.jit
def move_tile_of_either(
    job: tl.tuple,
    other: tl.tuple,
    tiles: tl.tensor,
    SOURCE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    PLAN: tl.constexpr,
    OTHER_SOURCE: tl.constexpr,
    OTHER_QUANTIZE: tl.constexpr,
    OTHER_PLAN: tl.constexpr,
) -> None:
    """Two jobs in one launch. The first has so many `tiles`."""
    if tl.program_id(0) < tiles:
        run(tl.program_id(0), job, SOURCE, QUANTIZE, PLAN)
    else:
        run(tl.program_id(0) - tiles, other, OTHER_SOURCE, OTHER_QUANTIZE, OTHER_PLAN)
