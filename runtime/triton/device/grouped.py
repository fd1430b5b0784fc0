"""The grouped matmul, and the kernels that lay out its rows."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qgen.runtime.triton.device.matmul import banded, empty_sums, scaled, step, store_result, tile_of


@triton.jit
def follow_stream(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def list_blocks(
    counts: tl.tensor, table: tl.tensor, sizes: tl.tuple, MASKED: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Cuts the groups into blocks of rows: (group, first row, end) each.

    `sizes` is (groups, rows, a block's height, the most blocks).
    The rows after the last group are group -1, and a block that is not needed has no rows.
    One more entry has how many blocks belong to groups, and the end of their rows in its last place.
    """
    groups, rows, height, most = sizes
    group = tl.arange(0, GROUPS)
    count = tl.load(counts + group, group < groups, 0 if MASKED else rows)
    count = tl.minimum(tl.maximum(count, 0), rows).to(tl.int64)
    start = count * 0 if MASKED else tl.minimum(tl.cumsum(count, 0) - count, rows)
    first, end = start.to(tl.int32), tl.minimum(start + count, rows).to(tl.int32)
    blocks = (end - first + height - 1) // height
    before = tl.cumsum(blocks, 0) - blocks
    entry = table + 3 * before.to(tl.int64)
    for i in range(tl.max(blocks, 0)):
        tl.store(entry + 3 * i, tl.where(group < groups, group, -1), i < blocks)
        tl.store(entry + 3 * i + 1, first + i * height, i < blocks)
        tl.store(entry + 3 * i + 2, tl.minimum(end, first + (i + 1) * height), i < blocks)
    for word in range(3 * tl.sum(blocks, 0), 3 * most, GROUPS):
        tl.store(table + word + group, 0, word + group < 3 * most)
    tl.store(table + 3 * most + group * 0, before, group == groups)
    tl.store(table + 3 * most + 2 + group * 0, first, group == groups)


@triton.jit
def gather_rows(
    rows: tl.tensor, sources: tl.tensor, out: tl.tensor, count: tl.tensor, sizes: tl.tuple, TILE: tl.constexpr
) -> None:
    """`sizes` is (width, pitch), in four words. Tiles go down columns, so that repeats find the L2 cache."""
    width, pitch = sizes
    number, down = tl.program_id(0) - 1, tl.cdiv(count, TILE.rows)
    row = (number % down * TILE.rows + tl.arange(0, TILE.rows)[:, None]).to(tl.int64)
    word = number // down * TILE.words + tl.arange(0, TILE.words)[None, :]
    exists, source = (row < count) & (word < 4 * width), tl.load(sources + row, row < count).to(tl.int64)
    tl.store(out + 4 * row * width + word, tl.load(rows + 4 * source * pitch + word, exists), exists)


@triton.jit
def lay_out_groups(
    counts: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    aligned_rows: tl.tensor,
    sources: tl.tensor,
    aligned_out: tl.tensor,
    row_sizes: tl.tuple,
    MASKED: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The first program lists the blocks, and any others gather rows."""
    follow_stream(OVERLAPS)
    if tl.program_id(0) == 0:
        list_blocks(counts, table, sizes, MASKED, GROUPS)
    else:
        gather_rows(aligned_rows, sources, aligned_out, sizes[1], row_sizes, TILE)


@triton.jit
def tiles_of(
    a: tl.tuple, b: tl.tuple, block: tl.tuple, start: tl.tensor, k: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """The left tile and the right. `block` is (group, first row, end, first column, the rows' sources)."""
    group, first, end, first_column, sources = block
    matrix = group if PLAN.masked else group * 0
    x = a[0], a[1], matrix, first, start, a[2] if PLAN.gathers else end, k, (sources, end), matrix
    y = tile_of(b, tl.maximum(group, 0), first_column, start, k)
    if PLAN.swapped:
        return y, x
    else:
        return x, y


@triton.jit
def multiply_groups(
    a: tl.tuple,
    b: tl.tuple,
    result: tl.tuple,
    k: tl.tensor,
    routes: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`routes` is (the table of blocks, the rows' sources, targets and factors)."""
    A: tl.constexpr = PLAN.right if PLAN.swapped else PLAN.left
    B: tl.constexpr = PLAN.left if PLAN.swapped else PLAN.right
    across = (b[2] - 1) // B.rows + 1
    number, column_tile = banded(tl.program_id(0), tl.num_programs(0) // across, across, PLAN)
    follow_stream(PLAN.dependent_launch)
    entry = routes[0] + 3 * number.to(tl.int64)
    group, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first < end:
        block = group, first, end, column_tile * B.rows, routes[1]
        total, sums = empty_sums(PLAN)
        for each in range(tl.where(group < 0, 0, (k - 1) // PLAN.depth + 1)):
            x, y = tiles_of(a, b, block, each * PLAN.depth, k, PLAN)
            total, sums = step(total, sums, x, y, LEFT, RIGHT, PLAN)
        x, y = tiles_of(a, b, block, k * 0, k, PLAN)
        v = scaled(total, sums, x, y, result, LEFT, RIGHT, PLAN)

        row, column = first + tl.arange(0, A.rows), block[3] + tl.arange(0, B.rows)
        down, along = (row[None, :], column[:, None]) if PLAN.swapped else (row[:, None], column[None, :])
        exists = down < end
        if PLAN.weighs:
            v *= tl.load(routes[3] + down, exists, 0.0)
        if PLAN.scatters:
            down = tl.load(routes[2] + down, exists, 0)
        matrix = group if PLAN.masked else group * 0
        store_result(tl.where(group < 0, 0.0, v), result, matrix, down, along, exists & (along < b[2]), PLAN)
