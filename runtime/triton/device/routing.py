"""Where a row's data lies, when that is decided on the device.

A row that is not live reads as zero if the routing masks the source, and is not written if it masks the sink.
With a paged cache, a tile's rows count each token's heads in turn. `tile[7]` is then (heads, block size,
sequence length, blocks), the first three as divisors. With a list of sources, it is (matrices, offsets).
"""

import triton
import triton.language as tl


@triton.jit
def divided(n: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and the remainder. `divisor` is (value, multiplier, shift)."""
    wide = n.to(tl.uint32).to(tl.uint64) * divisor[1].to(tl.uint64)
    whole = (wide >> divisor[2].to(tl.uint64)).to(tl.int32)
    return whole, n - whole * divisor[0]


@triton.jit
def index_address(tile: tl.tuple, OPERAND: tl.constexpr, matrix: tl.tensor) -> tl.tensor:
    return tile[0][OPERAND] + matrix.to(tl.int64) * tile[1][OPERAND][0]


@triton.jit
def route(tile: tl.tuple, row: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Whether a row is live, its block and its place there. One that is not live leads to block 0."""
    FIRST: tl.constexpr = PLAN.routing.indices[0]
    if PLAN.routing.kind == "valid rows":  # a full matrix keeps its layout's rows of padding
        count = tl.load(index_address(tile, FIRST, tile[2]))
        return (row < count) | (tile[5] <= count), row, row
    elif PLAN.routing.kind == "slots":
        slot = tl.load(index_address(tile, FIRST, divided(row, tile[7][0])[0]), row < tile[5], -1)
        live = (slot >= 0) & (slot < tile[7][3] * tile[7][1][0])
        block, offset = divided(tl.where(live, slot, 0).to(tl.int32), tile[7][1])
        return live, block, offset
    else:
        sequence, position = divided(divided(tl.where(row < tile[5], row, 0), tile[7][0])[0], tile[7][2])
        page, offset = divided(position, tile[7][1])
        block = tl.load(index_address(tile, FIRST, sequence) + page.to(tl.int64) * tile[1][FIRST][2])
        live = (block >= 0) & (block < tile[7][3])
        if len(PLAN.routing.indices) > 1:
            live &= position < tl.load(index_address(tile, tl.constexpr(PLAN.routing.indices[1]), sequence))
        return live, tl.where(live, block, 0), offset


@triton.jit
def check_slots(tile: tl.tuple, PLAN: tl.constexpr) -> None:
    row = tile[3] + tl.arange(0, PLAN.rows)
    FIRST: tl.constexpr = PLAN.routing.indices[0]
    slot = tl.load(index_address(tile, FIRST, divided(row, tile[7][0])[0]), row < tile[5], -1)
    tl.device_assert(slot < tile[7][3] * tile[7][1][0], "slot_mapping has a slot past the cache's end")


@triton.jit
def row_at(tile: tl.tuple, place: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The row at a place in the tile. Gathered rows are listed in `tile[7]`, as (their numbers, the end)."""
    if PLAN.routing.kind == "gathered":
        return tl.load(tile[7][0] + (tile[3] + place), tile[3] + place < tile[7][1], tile[5])
    else:
        return tile[3] + place


@triton.jit
def if_read(wanted: tl.tensor, tile: tl.tuple, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.routing.masks_source:
        wanted &= route(tile, row, PLAN)[0]
    return wanted


@triton.jit
def if_written(wanted: tl.tensor, tile: tl.tuple, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.routing.masks_sink:
        wanted &= route(tile, row, PLAN)[0]
    return wanted


@triton.jit
def member_offset(tile: tl.tuple, OPERAND: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """In items, from the first member. They are arguments, so that a CUDA graph can capture them."""
    CAPACITY: tl.constexpr = PLAN.routing.capacity
    if PLAN.routing.routed[OPERAND]:
        offset = tl.cast(tile[7][1][OPERAND * CAPACITY], tl.int64)
        for member in tl.static_range(1, CAPACITY):
            offset = tl.where(tile[8] == member, tile[7][1][OPERAND * CAPACITY + member], offset)
        return offset
    else:
        return tile[8].to(tl.int64) * tile[1][OPERAND][3]


@triton.jit
def row_address(
    tile: tl.tuple, OPERAND: tl.constexpr, matrix: tl.tensor, row: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    start, strides = tile[0][OPERAND], tile[1][OPERAND]
    if PLAN.routing.kind == "members":
        start += member_offset(tile, OPERAND, PLAN)
    if PLAN.routing.is_paged:
        token, head = divided(row, tile[7][0])
        if PLAN.routing.routed[OPERAND]:
            _, block, offset = route(tile, row, PLAN)
            above = block.to(tl.int64) * strides[3] + offset.to(tl.int64) * strides[0]
        else:
            above = token.to(tl.int64) * strides[0]
        return start + (above + head.to(tl.int64) * strides[1])
    else:
        return start + (matrix.to(tl.int64) * strides[0] + row.to(tl.int64) * strides[1])
