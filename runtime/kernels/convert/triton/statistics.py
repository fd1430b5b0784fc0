"""Statistics over a level's cells: within a tile, or across tiles through memory in an earlier pass."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import (
    bits_of,
    from_bits,
    max_keeping_nan,
    min_keeping_nan,
    negated,
    number,
    number_of_bits,
)
from qgen.runtime.kernels.common.triton.tile import cell_address, cells, load_cells


@triton.jit
def key_of(v: tl.tensor, STATISTIC: tl.constexpr) -> tl.tensor:
    """An integer that rises with the statistic, and is highest for NaN."""
    if STATISTIC == "amax":
        return bits_of(v) & 0x7FFFFFFF
    else:
        bits = bits_of(negated(v) if STATISTIC == "min" else v)
        return tl.where(v == v, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)


@triton.jit
def from_key(key: tl.tensor, STATISTIC: tl.constexpr) -> tl.tensor:
    if STATISTIC == "amax":
        return from_bits(key)
    else:
        v = from_bits(key ^ ((key >> 31) & 0x7FFFFFFF))
        return negated(v) if STATISTIC == "min" else v


@triton.jit
def fold_axis(v: tl.tensor, AXIS: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    if HOW == "key":
        return tl.max(v, AXIS, keep_dims=True)
    elif HOW == "any sum":
        return tl.sum(v, AXIS, keep_dims=True)
    elif HOW == "min":
        return tl.reduce(v, AXIS, min_keeping_nan, keep_dims=True)
    else:
        return tl.reduce(v, AXIS, max_keeping_nan, keep_dims=True)


@triton.jit
def add_pairs(v: tl.tensor, AXIS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Along an axis of size 2. The sum of two numbers is the one whose order cannot vary."""
    total = tl.sum(v, AXIS, keep_dims=True)
    if CONFIG.interpreted:  # whose sum starts from +0
        total = tl.where(tl.max(bits_of(v), AXIS, keep_dims=True) == -(1 << 31), negated(total), total)
    return total


@triton.jit
def fold(v: tl.tensor, FOLD: tl.constexpr, HOW: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Reduces runs of 2^bits along one axis. The result broadcasts back to where its terms were."""
    if HOW == "sum":  # one reshape for the whole tree, as a chain of them takes minutes to compile
        runs = tl.reshape(v, tl.constexpr(FOLD.tree))
        for i in tl.static_range(tl.constexpr(FOLD.bits)):
            runs = add_pairs(runs, FOLD.bits - i, CONFIG)
        # Going back the same way keeps the tile's layout, where a reshape would give each thread all of it.
        v = tl.reshape(tl.broadcast_to(runs, tl.constexpr(FOLD.tree)), v.shape)
        if FOLD.whole:
            v = from_bits(fold_axis(bits_of(v), FOLD.axis, "key"))
        return v
    elif FOLD.whole:
        return fold_axis(v, FOLD.axis, HOW)
    else:
        runs = fold_axis(tl.reshape(v, (FOLD.outer, 1 << FOLD.bits, FOLD.inner)), 1, HOW)
        return tl.reshape(tl.broadcast_to(runs, (FOLD.outer, 1 << FOLD.bits, FOLD.inner)), v.shape)


@triton.jit
def fold_all(v: tl.tensor, USE: tl.constexpr, HOW: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(len(USE.folds)):
        v = fold(v, USE.folds[i], HOW, CONFIG)
    return v


@triton.jit
def reduce_patches(
    v: tl.tensor, tile: tl.tuple, STATISTIC: tl.constexpr, USE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    OVER: tl.constexpr = USE.over
    v = tl.broadcast_to(v, (OVER.shape[0], OVER.shape[1], OVER.shape[2]))
    if USE.masked:  # a finer cell counts once, through its first place
        _, _, _, exists, leads = cells(tile, OVER, CONFIG)
        v = tl.where(exists & leads, v, number_of_bits(USE.identity))
    if STATISTIC == "sum":
        return fold_all(v, USE, "sum" if USE.in_order else "any sum", CONFIG)
    elif STATISTIC == "peak" and v.numel < (1 << USE.spare_bits):  # they hold the order, above the sign
        order = tl.reshape(tl.arange(0, v.numel), v.shape)
        bits = bits_of(v).to(tl.uint32, bitcast=True)
        earliness = (order ^ (v.numel - 1)).to(tl.uint32)
        key = fold_all(bits << 1 | bits >> 31 | earliness << 1, USE, "key", CONFIG)
        return from_bits(key >> (USE.spare_bits + 1) << USE.spare_bits | key << 31)
    elif STATISTIC == "peak":
        size = key_of(v, "amax")
        largest = fold_all(size, USE, "key", CONFIG)
        order = tl.reshape(tl.arange(0, v.numel), v.shape)
        first = fold_all(
            tl.where(size == largest, 2 * (v.numel - order) - (bits_of(v) >> 31), 0), USE, "key", CONFIG
        )
        return from_bits(largest | (first << 31))
    elif CONFIG.ptx:
        return fold_all(tl.abs(v) if STATISTIC == "amax" else v, USE, STATISTIC, CONFIG)
    else:
        return from_key(fold_all(key_of(v, STATISTIC), USE, "key", CONFIG), STATISTIC)


@triton.jit
def reduce_tile(
    v: tl.tensor, tile: tl.tuple, STATISTIC: tl.constexpr, USE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Where chunks exist whole or not at all, they are reduced first and masked afterwards."""
    if USE.in_chunks is not None:
        v = reduce_patches(v, tile, STATISTIC, USE.in_chunks, CONFIG)
    return reduce_patches(v, tile, STATISTIC, USE, CONFIG)


@triton.jit
def emit(
    parts: tl.tensor, tile: tl.tuple, STATISTIC: tl.constexpr, USE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """An ordered statistic leaves one part for each patch; the others meet in their cell's key."""
    _, _, _, exists, leads = cells(tile, USE.patch, CONFIG)
    matrix, row, column, _, _ = cells(tile, USE.to.level, CONFIG)
    place, wanted = tl.broadcast(cell_address(tile, USE.to, matrix, row, column, CONFIG), exists & leads)
    if USE.ordered:
        tl.store(place, bits_of(parts), wanted)
    else:
        key = (key_of(parts, STATISTIC) ^ -0x80000000).to(tl.uint32, bitcast=True)  # rises from zero
        tl.atomic_max(place.to(tl.pointer_type(tl.uint32)), key, wanted, sem="relaxed")


@triton.jit
def reduce(
    v: tl.tensor, tile: tl.tuple, INDEX: tl.constexpr, STATISTIC: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    USE: tl.constexpr = CONFIG.statistics[INDEX]
    if USE.kind == "in tile":
        return reduce_tile(v, tile, STATISTIC, USE, CONFIG)
    elif USE.kind == "fetch":
        found = load_cells(tile, USE.cells, CONFIG)
        return from_bits(found) if USE.ordered else from_key(found ^ -0x80000000, STATISTIC)
    else:
        if USE.kind == "emit":
            emit(reduce_tile(v, tile, STATISTIC, USE.within, CONFIG), tile, STATISTIC, USE, CONFIG)
        return number(0.0)
