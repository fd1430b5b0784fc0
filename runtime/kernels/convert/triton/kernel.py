"""The kernel template: each program moves one tile from an input to an output."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arguments import Tile
from qgen.runtime.kernels.common.triton.dense import (
    load_values,
    prefetch_values,
    store_dense,
    store_values,
)
from qgen.runtime.kernels.common.triton.formats import decode, encode, round_to
from qgen.runtime.kernels.common.triton.reader import follow_stream, whole_tile
from qgen.runtime.kernels.common.triton.records import store_records
from qgen.runtime.kernels.common.triton.routing import check_slots, divided, if_read, route
from qgen.runtime.kernels.common.triton.tile import as_elements, places, store_cells
from qgen.runtime.kernels.convert.triton.rotation import flipped, mixed


class Conversion(NamedTuple):
    arrays: Any
    strides: Any
    rows: Any
    columns: Any
    tiles_down: Any
    tiles_across: Any
    routing: Any


@triton.jit
def store_quantized(x: tl.tensor, tile: tl.tuple, QUANTIZE: tl.constexpr, CONFIG: tl.constexpr) -> None:
    results = QUANTIZE(x, tile, CONFIG)
    if not CONFIG.gathers:
        store_parts(tile, results, CONFIG)


@triton.jit
def store_parts(tile: tl.tuple, results: tl.tuple, CONFIG: tl.constexpr) -> None:
    if CONFIG.output.records is not None:
        store_records(tile, CONFIG.output.records, results, CONFIG)
    else:
        store_dense(tile, CONFIG.output.parts[0], whole_tile(results[0], CONFIG), CONFIG)
    for i in tl.static_range(1, len(CONFIG.output.parts)):
        if CONFIG.output.parts[i].kind == "cells" and not CONFIG.output.parts[i].stays:
            store_cells(tile, CONFIG.output.parts[i], results[i], CONFIG)


@triton.jit
def load_input(tile: tl.tuple, INPUT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.input.kind == "values":
        x = decode(load_values(tile, CONFIG.input, CONFIG), CONFIG.input.cast.format, CONFIG)
    elif CONFIG.input.kind == "produced":
        results = INPUT(tile, CONFIG.input.config)
        x = results[0]
        if CONFIG.input.written is not None:
            residual = encode(whole_tile(results[1], CONFIG), CONFIG.dtype, CONFIG)
            store_values(tile, CONFIG.input.written, residual, CONFIG)
    else:
        x = INPUT(tile, CONFIG)
    if CONFIG.undone is not None:
        x = flipped(mixed(whole_tile(x, CONFIG), CONFIG.undone, CONFIG), tile, CONFIG.undone, CONFIG)
    if CONFIG.input.kind == "quantized" and CONFIG.output.kind != "values":
        x = round_to(x, CONFIG.dtype, CONFIG)
    if CONFIG.input.kind != "values" and CONFIG.routing.masks_input:
        row, _, real = places(tile, CONFIG.element, CONFIG)
        x = tl.where(if_read(real, tile, row, CONFIG), x, 0.0)
    return rotated(whole_tile(x, CONFIG), tile, CONFIG)


@triton.jit
def rotated(x: tl.tensor, tile: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.applied is not None:
        x = mixed(flipped(x, tile, CONFIG.applied, CONFIG), CONFIG.applied, CONFIG)
    return x


@triton.jit
def move(tile: tl.tuple, INPUT: tl.constexpr, QUANTIZE: tl.constexpr, CONFIG: tl.constexpr) -> None:
    if CONFIG.copies:
        store_values(tile, CONFIG.output, load_values(tile, CONFIG.input, CONFIG), CONFIG)
    elif CONFIG.output.kind == "values":
        store_values(
            tile, CONFIG.output, encode(load_input(tile, INPUT, CONFIG), CONFIG.output.cast, CONFIG), CONFIG
        )
    else:
        store_quantized(load_input(tile, INPUT, CONFIG), tile, QUANTIZE, CONFIG)


@triton.jit
def tile_at(index: tl.tensor, problem: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    index, across = divided(index, problem.tiles_across)
    matrix, down = divided(index, problem.tiles_down)
    member = matrix
    if CONFIG.routing.kind == "members":
        member, matrix = divided(matrix, problem.routing.matrices)
    INDEX: tl.constexpr = tl.int64 if CONFIG.wide else tl.int32
    first_row, first_column = down.to(INDEX) * CONFIG.rows, across.to(INDEX) * CONFIG.columns
    return Tile(
        problem.arrays,
        problem.strides,
        matrix,
        first_row,
        first_column,
        problem.rows,
        problem.columns,
        problem.routing,
        member,
    )


@triton.jit
def run(
    index: tl.tensor, problem: tl.tuple, INPUT: tl.constexpr, QUANTIZE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    tile = tile_at(index, problem, CONFIG)
    if CONFIG.dependent_launch:  # noqa: SIM102 - only the first is constant
        if tl.program_id(0) < CONFIG.early_tiles:
            for i in tl.static_range(len(CONFIG.prefetched)):
                prefetch_values(tile, CONFIG.prefetched[i], CONFIG)
    follow_stream(CONFIG.dependent_launch)
    if CONFIG.routing.kind == "slots":
        check_slots(tile, CONFIG)
    if CONFIG.routing.skips_tiles:
        if (tile.first_row == 0) | route(tile, tile.first_row, CONFIG)[0]:
            move(tile, INPUT, QUANTIZE, CONFIG)
    else:
        move(tile, INPUT, QUANTIZE, CONFIG)


@triton.jit
def move_tile(problem: tl.tuple, INPUT: tl.constexpr, QUANTIZE: tl.constexpr, CONFIG: tl.constexpr) -> None:
    index = tl.num_programs(0) - 1 - tl.program_id(0) if CONFIG.backwards else tl.program_id(0)
    run(index, problem, INPUT, QUANTIZE, CONFIG)


@triton.jit
def move_tile_of_either(
    problem: tl.tuple,
    other: tl.tuple,
    tiles: tl.tensor,
    INPUT: tl.constexpr,
    QUANTIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    OTHER_INPUT: tl.constexpr,
    OTHER_QUANTIZE: tl.constexpr,
    OTHER_CONFIG: tl.constexpr,
) -> None:
    """Two problems in one launch. The first has so many `tiles`."""
    if tl.program_id(0) < tiles:
        run(tl.program_id(0), problem, INPUT, QUANTIZE, CONFIG)
    else:
        run(tl.program_id(0) - tiles, other, OTHER_INPUT, OTHER_QUANTIZE, OTHER_CONFIG)


@triton.jit
def move_tile_both_ways(
    problem: tl.tuple,
    other: tl.tuple,
    tiles: tl.tensor,
    INPUT: tl.constexpr,
    QUANTIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    OTHER_INPUT: tl.constexpr,
    OTHER_QUANTIZE: tl.constexpr,
    OTHER_CONFIG: tl.constexpr,
) -> None:
    """A square tile, and its transpose."""
    tile = tile_at(tiles - 1 - tl.program_id(0) if CONFIG.backwards else tl.program_id(0), problem, CONFIG)
    follow_stream(CONFIG.dependent_launch)
    bits = load_values(tile, CONFIG.input, CONFIG)
    store_quantized(rotated(decode(bits, CONFIG.dtype.format, CONFIG), tile, CONFIG), tile, QUANTIZE, CONFIG)
    bits = tl.reshape(bits.to(tl.int16) if CONFIG.input.bits == 16 else bits, (CONFIG.rows, CONFIG.columns))
    x = decode(as_elements(tl.trans(bits), OTHER_CONFIG).to(tl.int32), CONFIG.dtype.format, CONFIG)
    down = tile.matrix * problem.tiles_across.number + (tile.first_column // CONFIG.columns).to(tl.int32)
    index = down * problem.tiles_down.number + (tile.first_row // CONFIG.rows).to(tl.int32)
    mirrored = tile_at(index, other, OTHER_CONFIG)
    store_quantized(rotated(x, mirrored, OTHER_CONFIG), mirrored, OTHER_QUANTIZE, OTHER_CONFIG)
