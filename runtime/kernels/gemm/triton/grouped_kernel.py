"""The grouped matmul, and the kernels that lay out its rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arguments import Gathered, Tile
from qgen.runtime.kernels.common.triton.reader import follow_stream
from qgen.runtime.kernels.gemm.triton.kernel import banded, empty_sums, scaled, step, store_result, tile_of


class Groups(NamedTuple):
    groups: Any
    rows: Any
    height: Any
    """Of a block."""
    most: Any
    """Blocks."""


class Gather(NamedTuple):
    rows: Any
    sources: Any
    out: Any
    width: Any
    """In vectors of four words, as is the pitch."""
    pitch: Any


class Grouped(NamedTuple):
    blocks: Any
    sources: Any
    targets: Any
    factors: Any


class Block(NamedTuple):
    group: Any
    first: Any
    end: Any
    first_column: Any
    sources: Any


@triton.jit
def list_blocks(
    counts: tl.tensor, table: tl.tensor, sizes: tl.tuple, MASKED: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Cuts the groups into blocks of rows: (group, first row, end) each.

    The rows after the last group are group -1, and a block that is not needed has no rows.
    One more entry has how many blocks belong to groups, and the end of their rows in its last place.
    """
    groups, rows, height, most = sizes.groups, sizes.rows, sizes.height, sizes.most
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
def gather_rows(gather: tl.tuple, count: tl.tensor, TILE: tl.constexpr) -> None:
    """Tiles go down columns, so that repeats find the L2 cache."""
    rows, sources, out, width, pitch = gather.rows, gather.sources, gather.out, gather.width, gather.pitch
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
    gather: tl.tuple,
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
        gather_rows(gather, sizes.rows, TILE)


@triton.jit
def tiles_of(
    a: tl.tuple, b: tl.tuple, block: tl.tuple, start: tl.tensor, k: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The left tile and the right."""
    matrix = block.group if CONFIG.masked else block.group * 0
    rows = a.rows if CONFIG.gathers else block.end
    x = Tile(
        a.arrays, a.strides, matrix, block.first, start, rows, k, Gathered(block.sources, block.end), matrix
    )
    y = tile_of(b, tl.maximum(block.group, 0), block.first_column, start, k)
    if CONFIG.swap_ab:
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
    CONFIG: tl.constexpr,
) -> None:
    A: tl.constexpr = CONFIG.right if CONFIG.swap_ab else CONFIG.left
    B: tl.constexpr = CONFIG.left if CONFIG.swap_ab else CONFIG.right
    across = (b.rows - 1) // B.rows + 1
    number, column_tile = banded(tl.program_id(0), tl.num_programs(0) // across, across, CONFIG)
    follow_stream(CONFIG.dependent_launch)
    entry = routes.blocks + 3 * number.to(tl.int64)
    group, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first < end:
        block = Block(group, first, end, column_tile * B.rows, routes.sources)
        total, sums = empty_sums(CONFIG)
        for each in range(tl.where(group < 0, 0, (k - 1) // CONFIG.block_k + 1)):
            x, y = tiles_of(a, b, block, each * CONFIG.block_k, k, CONFIG)
            total, sums = step(total, sums, x, y, LEFT, RIGHT, CONFIG)
        x, y = tiles_of(a, b, block, k * 0, k, CONFIG)
        v = scaled(total, sums, x, y, result, LEFT, RIGHT, CONFIG)

        row, column = first + tl.arange(0, A.rows), block.first_column + tl.arange(0, B.rows)
        down, along = (row[None, :], column[:, None]) if CONFIG.swap_ab else (row[:, None], column[None, :])
        exists = down < end
        if CONFIG.weighs:
            v *= tl.load(routes.factors + down, exists, 0.0)
        if CONFIG.scatters:
            down = tl.load(routes.targets + down, exists, 0)
        matrix = group if CONFIG.masked else group * 0
        store_result(
            tl.where(group < 0, 0.0, v), result, matrix, down, along, exists & (along < b.rows), CONFIG
        )
