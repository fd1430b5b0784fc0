"""Where a row's data lies, when that is decided on the device.

A row that is not live reads as zero if the routing masks the input, and is not written if it masks the
output.
With a paged cache, a tile's rows count each token's heads in turn; but with "pages" they are one
sequence's tokens, and the tile's member is their head.
"""

import triton
import triton.language as tl


@triton.jit
def divided(n: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and the remainder."""
    wide = n.to(tl.uint32).to(tl.uint64) * divisor.multiplier.to(tl.uint64)
    whole = (wide >> divisor.shift.to(tl.uint64)).to(tl.int32)
    return whole, n - whole * divisor.number


@triton.jit
def index_address(tile: tl.tuple, ARRAY: tl.constexpr, matrix: tl.tensor) -> tl.tensor:
    return tile.arrays[ARRAY] + matrix.to(tl.int64) * tile.strides[ARRAY].matrix


@triton.jit
def route(tile: tl.tuple, row: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Whether a row is live, its block and its place there. One that is not live leads to block 0."""
    FIRST: tl.constexpr = CONFIG.routing.indices[0] if len(CONFIG.routing.indices) > 0 else None
    if CONFIG.routing.kind == "pages":
        SIZE: tl.constexpr = CONFIG.routing.capacity
        place, counts = row.to(tl.uint32), (row >= tile.routing.start) & (row < tile.rows)
        block = tl.load(tile.routing.table + place // SIZE, counts, -1)
        live = (block >= 0) & (block < tile.routing.blocks)
        return live, tl.where(live, block, 0), place % SIZE
    elif CONFIG.routing.kind == "valid rows":  # a full matrix keeps its layout's rows of padding
        count = tl.load(index_address(tile, FIRST, tile.matrix))
        return (row < count) | (tile.rows <= count), row, row
    elif CONFIG.routing.kind == "slots":
        slot = tl.load(index_address(tile, FIRST, divided(row, tile.routing.heads)[0]), row < tile.rows, -1)
        live = (slot >= 0) & (slot < tile.routing.blocks * tile.routing.block_size.number)
        block, offset = divided(tl.where(live, slot, 0).to(tl.int32), tile.routing.block_size)
        return live, block, offset
    else:
        sequence, position = divided(
            divided(tl.where(row < tile.rows, row, 0), tile.routing.heads)[0], tile.routing.length
        )
        page, offset = divided(position, tile.routing.block_size)
        block = tl.load(index_address(tile, FIRST, sequence) + page.to(tl.int64) * tile.strides[FIRST].column)
        live = (block >= 0) & (block < tile.routing.blocks)
        if len(CONFIG.routing.indices) > 1:
            live &= position < tl.load(index_address(tile, tl.constexpr(CONFIG.routing.indices[1]), sequence))
        return live, tl.where(live, block, 0), offset


@triton.jit
def check_slots(tile: tl.tuple, CONFIG: tl.constexpr) -> None:
    row = tile.first_row + tl.arange(0, CONFIG.rows)
    FIRST: tl.constexpr = CONFIG.routing.indices[0]
    slot = tl.load(index_address(tile, FIRST, divided(row, tile.routing.heads)[0]), row < tile.rows, -1)
    tl.device_assert(
        slot < tile.routing.blocks * tile.routing.block_size.number,
        "slot_mapping has a slot past the cache's end",
    )


@triton.jit
def row_at(tile: tl.tuple, place: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The row at a place in the tile."""
    if CONFIG.routing.kind == "gathered":
        return tl.load(
            tile.routing.sources + (tile.first_row + place),
            tile.first_row + place < tile.routing.end,
            tile.rows,
        )
    else:
        return tile.first_row + place


@triton.jit
def if_read(wanted: tl.tensor, tile: tl.tuple, row: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.routing.masks_input:
        wanted &= route(tile, row, CONFIG)[0]
    return wanted


@triton.jit
def if_written(wanted: tl.tensor, tile: tl.tuple, row: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.routing.masks_output:
        wanted &= route(tile, row, CONFIG)[0]
    return wanted


@triton.jit
def member_offset(tile: tl.tuple, ARRAY: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """In items, from the first member. They are arguments, so that a CUDA graph can capture them."""
    CAPACITY: tl.constexpr = CONFIG.routing.capacity
    if CONFIG.routing.routed[ARRAY]:
        offset = tl.cast(tile.routing.offsets[ARRAY * CAPACITY], tl.int64)
        for member in tl.static_range(1, CAPACITY):
            offset = tl.where(tile.member == member, tile.routing.offsets[ARRAY * CAPACITY + member], offset)
        return offset
    else:
        return tile.member.to(tl.int64) * tile.strides[ARRAY].outer


@triton.jit
def row_address(
    tile: tl.tuple, ARRAY: tl.constexpr, matrix: tl.tensor, row: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    start, strides = tile.arrays[ARRAY], tile.strides[ARRAY]
    if CONFIG.routing.kind == "members":
        start += member_offset(tile, ARRAY, CONFIG)
    if CONFIG.routing.kind == "pages":
        start += tile.member.to(tl.int64) * strides.row
        if CONFIG.routing.routed[ARRAY]:
            _, block, offset = route(tile, row, CONFIG)
            return start + (block.to(tl.int64) * strides.outer + offset.to(tl.int64) * strides.matrix)
        else:
            return start + row * 0
    elif CONFIG.routing.is_paged:
        token, head = divided(row, tile.routing.heads)
        if CONFIG.routing.routed[ARRAY]:
            _, block, offset = route(tile, row, CONFIG)
            above = block.to(tl.int64) * strides.outer + offset.to(tl.int64) * strides.matrix
        else:
            above = token.to(tl.int64) * strides.matrix
        return start + (above + head.to(tl.int64) * strides.row)
    else:
        return start + (matrix.to(tl.int64) * strides.matrix + row.to(tl.int64) * strides.row)
