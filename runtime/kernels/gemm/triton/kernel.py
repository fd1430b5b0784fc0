"""The matmul's kernel template. The tile reader loads each operand, and generated code decodes it.

The left operand's rows run down the accumulator, and the right one's across.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arguments import Tile
from qgen.runtime.kernels.common.triton.arithmetic import from_bits
from qgen.runtime.kernels.common.triton.formats import decode, encode, narrow, round_to
from qgen.runtime.kernels.common.triton.reader import follow_stream, load_part, whole_tile
from qgen.runtime.kernels.common.triton.routing import row_address, row_at


class Rows(NamedTuple):
    """An operand."""

    arrays: Any
    strides: Any
    rows: Any


class Vector(NamedTuple):
    start: Any
    stride: Any


class Result(NamedTuple):
    out: Any
    strides: Any
    bias: Any
    sums: Any
    parts: Any
    """Where K is split, one launch leaves each split's tiles here, and another adds them in order."""


@triton.jit
def tile_of(
    side: tl.tuple, matrix: tl.tensor, first_row: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tl.tuple:
    return Tile(side.arrays, side.strides, matrix, first_row, start, side.rows, k, matrix, matrix)


@triton.jit
def load_items(tile: tl.tuple, SIDE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The first operand as it lies in memory, which lets Triton copy it straight to the tensor cores."""
    row = row_at(tile, tl.arange(0, SIDE.rows)[:, None], SIDE.config)
    item = tile.first_column // SIDE.packing + tl.arange(0, CONFIG.block_k // SIDE.packing)[None, :]
    start = row_address(tile, 0, tile.matrix, row, SIDE.config).to(tl.pointer_type(SIDE.item))
    wanted = row < tile.rows
    if CONFIG.ragged:
        wanted &= item < (tile.columns + SIDE.packing - 1) // SIDE.packing
    step = 1 if SIDE.config.aligned else tl.cast(tile.strides[0].column, tl.int64)
    return tl.load(start + item * step, wanted, 0.0)


@triton.jit
def load_operand(
    tile: tl.tuple, DEQUANTIZE: tl.constexpr, SIDE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """As [rows, depth], with zeros past the end of K; and what to multiply each row's sums by."""
    factor = tl.full((1, 1), 1.0, tl.float32)
    if SIDE.direct:
        return load_items(tile, SIDE, CONFIG), factor
    else:
        if SIDE.mode == "plain":
            bits = load_items(tile, SIDE, CONFIG).to(tl.int32)
            v = decode(bits if SIDE.own.bits == 32 else bits & 0xFFFF, SIDE.own, SIDE.config)
            v = tl.reshape(v, (SIDE.rows, CONFIG.block_k, 1))
        elif SIDE.mode == "decoded":
            v = whole_tile(DEQUANTIZE(tile, SIDE.config), SIDE.config)
            if SIDE.normalizes:
                v, factor = normalized(v, SIDE)
        else:
            v = decode(load_part(tile, 0, SIDE.config), SIDE.own, SIDE.config)
            if SIDE.offset_part is not None and not SIDE.corrects:
                v -= load_offset(tile, SIDE)
            elif SIDE.offset != 0:
                v -= SIDE.offset
        v = tl.reshape(for_tensor_cores(v, SIDE), (SIDE.rows, CONFIG.block_k))
        if CONFIG.ragged:
            v = tl.where(
                tile.first_column + tl.arange(0, CONFIG.block_k)[None, :] < tile.columns, v, tl.zeros_like(v)
            )
        return v.to(SIDE.dtype, bitcast=True), factor


@triton.jit
def normalized(v: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Each row with its largest magnitude just below 2^15, and the powers of two that undo that."""
    fields = (v.to(tl.int32, bitcast=True) >> 23) & 0xFF
    largest = tl.max(tl.max(fields, 2, keep_dims=True), 1, keep_dims=True)
    largest = tl.minimum(tl.maximum(largest, 15), 254)
    return v * from_bits((268 - largest) << 23), lined_up(from_bits((largest - 14) << 23), SIDE)


@triton.jit
def for_tensor_cores(v: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """In the side's format, or as its bits. The interpreter multiplies every float as fp32."""
    if SIDE.dtype == tl.float32:
        return round_to(v, SIDE.cast, SIDE.config)
    elif SIDE.cast.format.bits == 16:
        return v.to(SIDE.dtype)
    else:
        return encode(v, SIDE.cast, SIDE.config).to(tl.int8)


@triton.jit
def load_offset(tile: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    return decode(
        load_part(tile, tl.constexpr(SIDE.offset_part), SIDE.offsets), SIDE.offset_format, SIDE.offsets
    )


@triton.jit
def lined_up(v: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """A value for each of a side's rows, or one for all, along that side's axis of the accumulator."""
    return tl.reshape(v, (v.numel, 1) if SIDE.is_left else (1, v.numel))


@triton.jit
def load_scales(tile: tl.tuple, DEQUANTIZE: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """`SIDE.scales` has the scheme decode a code of one."""
    return lined_up(DEQUANTIZE(tile, SIDE.scales), SIDE)


@triton.jit
def corrected(
    total: tl.tensor, sums: tl.tensor, tile: tl.tuple, SIDE: tl.constexpr, OTHER: tl.constexpr
) -> tl.tensor:
    """An integer sum without the side's zero point, given the sums of the other side's codes."""
    offset = lined_up(load_offset(tile, SIDE), SIDE).to(tl.int64)
    return total.to(tl.int64) - offset * lined_up(sums, OTHER).to(tl.int64)


@triton.jit
def load_block_scales(tile: tl.tuple, SIDE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    bits = tl.reshape(
        load_part(tile, tl.constexpr(SIDE.scale_part), SIDE.blocks), (SIDE.rows, CONFIG.block_k // SIDE.group)
    )
    return bits.to(tl.uint8).to(SIDE.scale_dtype, bitcast=True)


@triton.jit
def step(
    total: tl.tensor,
    sums: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    x, x_factor = load_operand(left, LEFT, CONFIG.left, CONFIG)
    y, y_factor = load_operand(right, RIGHT, CONFIG.right, CONFIG)
    if CONFIG.finds_sums:
        found = tl.sum((y if CONFIG.left.corrects else x).to(tl.int32), 1)
    if CONFIG.left.mode == "block scaled":
        x_scales, y_scales = (
            load_block_scales(left, CONFIG.left, CONFIG),
            load_block_scales(right, CONFIG.right, CONFIG),
        )
        total = tl.dot_scaled(x, x_scales, CONFIG.left.name, tl.trans(y), y_scales, CONFIG.right.name, total)
    elif CONFIG.promotes:
        part = tl.dot(x, tl.trans(y), input_precision=CONFIG.precision, out_dtype=CONFIG.sum_dtype)
        if CONFIG.left.corrects:
            part = corrected(part, found, left, CONFIG.left, CONFIG.right)
        elif CONFIG.right.corrects:
            part = corrected(part, found, right, CONFIG.right, CONFIG.left)
        scale = x_factor * y_factor
        if CONFIG.left.scales_steps:
            scale *= load_scales(left, LEFT, CONFIG.left)
        if CONFIG.right.scales_steps:
            scale *= load_scales(right, RIGHT, CONFIG.right)
        total = tl.fma(part.to(tl.float32), scale, total)
    else:
        total = tl.dot(x, tl.trans(y), total, input_precision=CONFIG.precision, out_dtype=CONFIG.sum_dtype)
        if CONFIG.finds_sums:
            sums += found
    return total, sums


@triton.jit
def load_vector(vector: tl.tuple, tile: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    """A value for each of the side's rows."""
    row = tile.first_row + tl.arange(0, SIDE.rows)
    return tl.load(vector.start + row.to(tl.int64) * vector.stride, row < tile.rows, 0)


@triton.jit
def scaled(
    total: tl.tensor,
    sums: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    result: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """With the zero point, the scales that span K, and the bias."""
    if CONFIG.has_sums:
        sums = (
            load_vector(result.sums, left, CONFIG.left)
            if CONFIG.swap_ab
            else load_vector(result.sums, right, CONFIG.right)
        )
    if CONFIG.left.corrects and not CONFIG.promotes:
        total = corrected(total, sums, left, CONFIG.left, CONFIG.right)
    elif CONFIG.right.corrects and not CONFIG.promotes:
        total = corrected(total, sums, right, CONFIG.right, CONFIG.left)
    v = total.to(tl.float32)
    if CONFIG.left.scales_total:
        v *= load_scales(left, LEFT, CONFIG.left)
    if CONFIG.right.scales_total:
        v *= load_scales(right, RIGHT, CONFIG.right)
    if CONFIG.bias is not None:
        if CONFIG.swap_ab:
            bits = load_vector(result.bias, left, CONFIG.left).to(tl.int32)[:, None]
        else:
            bits = load_vector(result.bias, right, CONFIG.right).to(tl.int32)[None, :]
        v += decode(bits, CONFIG.bias, CONFIG.out)
    return v


@triton.jit
def result_bits(v: tl.tensor, out: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    if OUT.interpreted:
        return tl.reshape(
            encode(tl.reshape(narrow(v[:, :, None], OUT), (v.numel, 1, 1)), OUT.dtype, OUT), v.shape
        )
    else:
        return v.to(OUT.native).to(out.dtype.element_ty, bitcast=True)


@triton.jit
def store_result(
    v: tl.tensor,
    result: tl.tuple,
    matrix: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    out, strides = result.out, result.strides
    place = out + (matrix.to(tl.int64) * strides.matrix + down.to(tl.int64) * strides.row)
    place += across if CONFIG.out.aligned else across.to(tl.int64) * strides.column
    tl.store(place, result_bits(v, out, CONFIG.out), exists)


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Tiles go down bands, so that those in flight share arrays in the L2 cache."""
    top = index // (CONFIG.band * across) * CONFIG.band
    height, within = tl.minimum(down - top, CONFIG.band), index % (CONFIG.band * across)
    return top + within % height, within // height


@triton.jit
def empty_sums(CONFIG: tl.constexpr) -> tl.tuple:
    """Of products, and of one side's codes."""
    total = tl.full(
        (CONFIG.left.rows, CONFIG.right.rows), 0, tl.float32 if CONFIG.promotes else CONFIG.sum_dtype
    )
    return total, tl.full((CONFIG.right.rows if CONFIG.left.corrects else CONFIG.left.rows,), 0, tl.int32)


@triton.jit
def multiply(
    left: tl.tuple,
    right: tl.tuple,
    result: tl.tuple,
    k: tl.tensor,
    splits: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    down, across = (left.rows - 1) // CONFIG.left.rows + 1, (right.rows - 1) // CONFIG.right.rows + 1
    index, split = tl.program_id(0), 0
    if CONFIG.stage == "split":
        index, split = index // splits, index % splits
    matrix = index // (down * across)
    left_tile, right_tile = banded(index % (down * across), down, across, CONFIG)
    first_left, first_right = left_tile * CONFIG.left.rows, right_tile * CONFIG.right.rows
    follow_stream(CONFIG.dependent_launch)

    total, sums = empty_sums(CONFIG)
    slots = (
        tl.arange(0, CONFIG.left.rows)[:, None] * CONFIG.right.rows + tl.arange(0, CONFIG.right.rows)[None, :]
    )
    parts = result.parts.to(tl.pointer_type(total.dtype)) + index.to(tl.int64) * splits * total.numel + slots
    if CONFIG.stage == "join":
        for each in range(splits):
            total += tl.load(parts + each * total.numel)
    else:
        steps = (k - 1) // CONFIG.block_k + 1
        share = tl.cdiv(steps, splits) if CONFIG.stage == "split" else steps
        for each in range(split * share, tl.minimum(steps, (split + 1) * share)):
            x = tile_of(left, matrix, first_left, each * CONFIG.block_k, k)
            y = tile_of(right, matrix, first_right, each * CONFIG.block_k, k)
            total, sums = step(total, sums, x, y, LEFT, RIGHT, CONFIG)
    if CONFIG.stage == "split":
        tl.store(parts + split * total.numel, total)
    else:
        x, y = tile_of(left, matrix, first_left, k * 0, k), tile_of(right, matrix, first_right, k * 0, k)
        v = scaled(total, sums, x, y, result, LEFT, RIGHT, CONFIG)
        row = first_left + tl.arange(0, CONFIG.left.rows)[:, None]
        column = first_right + tl.arange(0, CONFIG.right.rows)[None, :]
        exists = (row < left.rows) & (column < right.rows)
        store_result(
            v,
            result,
            matrix,
            column if CONFIG.swap_ab else row,
            row if CONFIG.swap_ab else column,
            exists,
            CONFIG,
        )
