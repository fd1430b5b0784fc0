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
def groups_of(
    ids: tl.tensor, pair: tl.tensor, sizes: tl.tuple, expert_map: tl.tensor, MAPPED: tl.constexpr
) -> tl.tensor:
    """Each pair's expert; the number of experts where it has none, and one more past the last pair."""
    pairs, experts, mapped, _ = sizes
    found = tl.load(ids + pair, pair < pairs, -1)
    if MAPPED:
        found = tl.load(expert_map + found, (found >= 0) & (found < mapped), -1)
    return tl.where(pair < pairs, tl.where((found >= 0) & (found < experts), found, experts), experts + 1).to(
        tl.int32
    )


@triton.jit
def sort_pairs(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each program finds one group's pairs, which needs no scratch memory and no atomics.

    `sizes` is (pairs, experts, the map's length, choices), and `results` is a `Sorted`.
    """
    follow_stream(OVERLAPS)
    group, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, sizes[0], BLOCK):
        earlier += (groups_of(ids, start + lane, sizes, expert_map, MAPPED) < group).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for start in range(0, sizes[0], BLOCK):
        pair = start + lane
        own = groups_of(ids, pair, sizes, expert_map, MAPPED) == group
        place = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(results[1] + place, pair, own)
        tl.store(results[2] + place, pair // sizes[3], own)
        tl.store(results[3] + place, tl.load(weights + pair, own), own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(results[0] + group, end - first, group < sizes[1])


@triton.jit
def list_blocks(
    counts: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    MASKED: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Cuts the groups into blocks of rows: (group, first row, end) each. `sizes` is (groups, rows, height).

    The rows after the last group are group -1, and a block that is not needed has no rows.
    One more entry has how many blocks belong to groups, and the end of their rows in its last place.
    """
    follow_stream(OVERLAPS)
    groups, rows, height = sizes
    block, group = tl.program_id(0), tl.arange(0, GROUPS)
    count = tl.load(counts + group, group < groups, 0 if MASKED else rows)
    count = tl.minimum(tl.maximum(count, 0), rows).to(tl.int64)
    start = count * 0 if MASKED else tl.minimum(tl.cumsum(count, 0) - count, rows)
    end = tl.minimum(start + count, rows)
    blocks = ((end - start).to(tl.int32) + height - 1) // height
    place = block - (tl.cumsum(blocks, 0) - blocks)
    own, first = (place >= 0) & (place < blocks), start + place * height
    entry = table + 3 * block.to(tl.int64)
    tl.store(entry, tl.sum(tl.where(own, tl.where(group < groups, group, -1), 0), 0))
    tl.store(entry + 1, tl.sum(tl.where(own, first, 0), 0).to(tl.int32))
    tl.store(entry + 2, tl.sum(tl.where(own, tl.minimum(end, first + height), 0), 0).to(tl.int32))
    if block == tl.num_programs(0) - 1:
        tl.store(entry + 3, tl.sum(tl.where(group < groups, blocks, 0), 0))
        tl.store(entry + 5, tl.max(tl.where(group < groups, end, 0), 0).to(tl.int32))


@triton.jit
def gather_rows(
    aligned_rows: tl.tensor,
    sources: tl.tensor,
    aligned_out: tl.tensor,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`sizes` is (the rows of the result, their width, the pitch of the others), in vectors of four words."""
    follow_stream(OVERLAPS)
    count, width, pitch = sizes
    first, word = tl.program_id(0).to(tl.int64) * (BLOCK // 4), tl.arange(0, 4)[None, :]
    vector = tl.arange(0, BLOCK // 4)[:, None]
    along = (first % width).to(tl.int32) + vector
    row = first // width + along // width
    source = tl.load(sources + row, row < count).to(tl.int64)
    found = tl.load(aligned_rows + 4 * (source * pitch + along % width) + word, row < count)
    tl.store(aligned_out + 4 * (first + vector) + word, found, row < count)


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
