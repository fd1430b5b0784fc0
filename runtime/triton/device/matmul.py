"""The matmul skeleton. An operand's tiles are read by the loaders and generated code that dequantize it.

A side is (operands, strides, rows). The left one's rows run down the accumulator, and the right one's across.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qgen.runtime.triton.device.arithmetic import from_bits
from qgen.runtime.triton.device.formats import decode, encode, narrow, round_to
from qgen.runtime.triton.device.kernel import load_part, whole_tile
from qgen.runtime.triton.device.routing import row_address, row_at


@triton.jit
def tile_of(
    side: tl.tuple, matrix: tl.tensor, first_row: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tl.tuple:
    return side[0], side[1], matrix, first_row, start, side[2], k, matrix, matrix


@triton.jit
def load_items(tile: tl.tuple, SIDE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The first operand as it lies in memory, which lets Triton copy it straight to the tensor cores."""
    row = row_at(tile, tl.arange(0, SIDE.rows)[:, None], SIDE.plan)
    item = tile[4] // SIDE.packing + tl.arange(0, PLAN.depth // SIDE.packing)[None, :]
    start = row_address(tile, 0, tile[2], row, SIDE.plan).to(tl.pointer_type(SIDE.item))
    wanted = row < tile[5]
    if PLAN.ragged:
        wanted &= item < (tile[6] + SIDE.packing - 1) // SIDE.packing
    step = 1 if SIDE.plan.aligned else tl.cast(tile[1][0][2], tl.int64)
    return tl.load(start + item * step, wanted, 0.0)


@triton.jit
def load_operand(
    tile: tl.tuple, DEQUANTIZE: tl.constexpr, SIDE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    """As [rows, depth], with zeros past the end of K; and what to multiply each row's sums by."""
    factor = tl.full((1, 1), 1.0, tl.float32)
    if SIDE.direct:
        return load_items(tile, SIDE, PLAN), factor
    else:
        if SIDE.mode == "plain":
            bits = load_items(tile, SIDE, PLAN).to(tl.int32)
            v = decode(bits if SIDE.own.bits == 32 else bits & 0xFFFF, SIDE.own, SIDE.plan)
            v = tl.reshape(v, (SIDE.rows, PLAN.depth, 1))
        elif SIDE.mode == "decoded":
            v = whole_tile(DEQUANTIZE(tile, SIDE.plan), SIDE.plan)
            if SIDE.normalizes:
                v, factor = normalized(v, SIDE)
        else:
            v = decode(load_part(tile, 0, SIDE.plan), SIDE.own, SIDE.plan)
            if SIDE.offset_part is not None and not SIDE.corrects:
                v -= load_offset(tile, SIDE)
            elif SIDE.offset != 0:
                v -= SIDE.offset
        v = tl.reshape(for_tensor_cores(v, SIDE), (SIDE.rows, PLAN.depth))
        if PLAN.ragged:
            v = tl.where(tile[4] + tl.arange(0, PLAN.depth)[None, :] < tile[6], v, tl.zeros_like(v))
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
        return round_to(v, SIDE.cast, SIDE.plan)
    elif SIDE.cast.format.bits == 16:
        return v.to(SIDE.dtype)
    else:
        return encode(v, SIDE.cast, SIDE.plan).to(tl.int8)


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
def load_block_scales(tile: tl.tuple, SIDE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    bits = tl.reshape(
        load_part(tile, tl.constexpr(SIDE.scale_part), SIDE.blocks), (SIDE.rows, PLAN.depth // SIDE.group)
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
    PLAN: tl.constexpr,
) -> tl.tuple:
    x, x_factor = load_operand(left, LEFT, PLAN.left, PLAN)
    y, y_factor = load_operand(right, RIGHT, PLAN.right, PLAN)
    if PLAN.finds_sums:
        found = tl.sum((y if PLAN.left.corrects else x).to(tl.int32), 1)
    if PLAN.left.mode == "block scaled":
        x_scales, y_scales = (
            load_block_scales(left, PLAN.left, PLAN),
            load_block_scales(right, PLAN.right, PLAN),
        )
        total = tl.dot_scaled(x, x_scales, PLAN.left.name, tl.trans(y), y_scales, PLAN.right.name, total)
    elif PLAN.promotes:
        part = tl.dot(x, tl.trans(y), input_precision=PLAN.precision, out_dtype=PLAN.sum_dtype)
        if PLAN.left.corrects:
            part = corrected(part, found, left, PLAN.left, PLAN.right)
        elif PLAN.right.corrects:
            part = corrected(part, found, right, PLAN.right, PLAN.left)
        scale = x_factor * y_factor
        if PLAN.left.scales_steps:
            scale *= load_scales(left, LEFT, PLAN.left)
        if PLAN.right.scales_steps:
            scale *= load_scales(right, RIGHT, PLAN.right)
        total = tl.fma(part.to(tl.float32), scale, total)
    else:
        total = tl.dot(x, tl.trans(y), total, input_precision=PLAN.precision, out_dtype=PLAN.sum_dtype)
        if PLAN.finds_sums:
            sums += found
    return total, sums


@triton.jit
def load_vector(vector: tl.tuple, tile: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    """`vector` is (start, stride), with a value for each of the side's rows."""
    row = tile[3] + tl.arange(0, SIDE.rows)
    return tl.load(vector[0] + row.to(tl.int64) * vector[1], row < tile[5], 0)


@triton.jit
def scaled(
    total: tl.tensor,
    sums: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    result: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """With the zero point, the scales that span K, and the bias."""
    _, _, bias, given_sums, _ = result
    if PLAN.has_sums:
        sums = (
            load_vector(given_sums, left, PLAN.left)
            if PLAN.swapped
            else load_vector(given_sums, right, PLAN.right)
        )
    if PLAN.left.corrects and not PLAN.promotes:
        total = corrected(total, sums, left, PLAN.left, PLAN.right)
    elif PLAN.right.corrects and not PLAN.promotes:
        total = corrected(total, sums, right, PLAN.right, PLAN.left)
    v = total.to(tl.float32)
    if PLAN.left.scales_total:
        v *= load_scales(left, LEFT, PLAN.left)
    if PLAN.right.scales_total:
        v *= load_scales(right, RIGHT, PLAN.right)
    if PLAN.bias is not None:
        if PLAN.swapped:
            bits = load_vector(bias, left, PLAN.left).to(tl.int32)[:, None]
        else:
            bits = load_vector(bias, right, PLAN.right).to(tl.int32)[None, :]
        v += decode(bits, PLAN.bias, PLAN.out)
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
    PLAN: tl.constexpr,
) -> None:
    out, strides, _, _, _ = result
    place = out + (matrix.to(tl.int64) * strides[0] + down.to(tl.int64) * strides[1])
    place += across if PLAN.out.aligned else across.to(tl.int64) * strides[2]
    tl.store(place, result_bits(v, out, PLAN.out), exists)


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Tiles go down bands, so that those in flight share operands in the L2 cache."""
    top = index // (PLAN.band * across) * PLAN.band
    height, within = tl.minimum(down - top, PLAN.band), index % (PLAN.band * across)
    return top + within % height, within // height


@triton.jit
def empty_sums(PLAN: tl.constexpr) -> tl.tuple:
    """Of products, and of one side's codes."""
    total = tl.full((PLAN.left.rows, PLAN.right.rows), 0, tl.float32 if PLAN.promotes else PLAN.sum_dtype)
    return total, tl.full((PLAN.right.rows if PLAN.left.corrects else PLAN.left.rows,), 0, tl.int32)


@triton.jit
def multiply(
    left: tl.tuple,
    right: tl.tuple,
    result: tl.tuple,
    k: tl.tensor,
    splits: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`result` is (out, its strides, the bias, the given sums, the parts).

    Where K is split, one launch leaves each split's tiles in the parts, and another adds them in order.
    """
    down, across = (left[2] - 1) // PLAN.left.rows + 1, (right[2] - 1) // PLAN.right.rows + 1
    index, split = tl.program_id(0), 0
    if PLAN.stage == "split":
        index, split = index // splits, index % splits
    matrix = index // (down * across)
    left_tile, right_tile = banded(index % (down * across), down, across, PLAN)
    first_left, first_right = left_tile * PLAN.left.rows, right_tile * PLAN.right.rows
    if PLAN.dependent_launch:
        gdc_wait()
        gdc_launch_dependents()

    total, sums = empty_sums(PLAN)
    slots = tl.arange(0, PLAN.left.rows)[:, None] * PLAN.right.rows + tl.arange(0, PLAN.right.rows)[None, :]
    parts = result[4].to(tl.pointer_type(total.dtype)) + index.to(tl.int64) * splits * total.numel + slots
    if PLAN.stage == "join":
        for each in range(splits):
            total += tl.load(parts + each * total.numel)
    else:
        steps = (k - 1) // PLAN.depth + 1
        share = tl.cdiv(steps, splits) if PLAN.stage == "split" else steps
        for each in range(split * share, tl.minimum(steps, (split + 1) * share)):
            x = tile_of(left, matrix, first_left, each * PLAN.depth, k)
            y = tile_of(right, matrix, first_right, each * PLAN.depth, k)
            total, sums = step(total, sums, x, y, LEFT, RIGHT, PLAN)
    if PLAN.stage == "split":
        tl.store(parts + split * total.numel, total)
    else:
        x, y = tile_of(left, matrix, first_left, k * 0, k), tile_of(right, matrix, first_right, k * 0, k)
        v = scaled(total, sums, x, y, result, LEFT, RIGHT, PLAN)
        row = first_left + tl.arange(0, PLAN.left.rows)[:, None]
        column = first_right + tl.arange(0, PLAN.right.rows)[None, :]
        exists = (row < left[2]) & (column < right[2])
        store_result(
            v, result, matrix, column if PLAN.swapped else row, row if PLAN.swapped else column, exists, PLAN
        )
