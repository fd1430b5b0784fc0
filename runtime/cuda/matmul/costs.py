"""Estimating a tile shape's time. The constants are fitted to dense and grouped products on an H100."""

import math
from typing import NamedTuple

from qgen.runtime.cuda.matmul.rows import width
from qgen.runtime.cuda.matmul.skeleton import Grid
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

BYTES_A_MICROSECOND, HALF_ROUND, SHARPNESS = 3.1e6, 0.6, 4
READ_AGAIN = 0.3
"""The share of a group's weights that its next block of rows does not find in the L2 cache."""


class Times(NamedTuple):
    """In microseconds."""

    launch: float
    step: float
    """That a block waits for, however idle its multiprocessor."""
    shared_step: float
    """More for each block on the multiprocessor."""
    ends: float
    """Of a tile."""
    split: float = 0
    """More for each doubling of the splits of K."""


def estimate(
    product: Product, tiles: Tiles, times: Times, grid: Grid, resident: int, processors: int
) -> float:
    """The larger of the time to move the weights and the result, and the busiest multiprocessor's."""
    matrices, blocks = _expected_blocks(product, tiles.rows) if product.grouping else (1.0, grid.down)
    count, steps = blocks * grid.across, -(-product.k // (tiles.depth * tiles.splits))
    rounds = _turns(product, count / resident) - (1 - HALF_ROUND) * bool(grid.halved)
    load = _turns(product, count * tiles.splits / processors)
    rows = product.grouped_rows or product.rows
    filled = 1.0 if tiles.swapped else min(1, (rows / blocks + 32) / tiles.rows)
    step = rounds * times.step + (load if tiles.swapped else rounds * filled) * times.shared_step
    busy = steps * step + rounds * (times.ends * filled + times.split * math.log2(tiles.splits))
    reads = matrices + READ_AGAIN * (blocks - matrices) * bool(product.grouping)
    moving = product.n * (reads * width(product.b) + 2 * rows) / BYTES_A_MICROSECOND
    return float(times.launch + (busy**SHARPNESS + moving**SHARPNESS) ** (1 / SHARPNESS))


def _expected_blocks(product: Product, height: int) -> tuple[float, float]:
    """The groups that have rows, and their blocks, where each row picks its group at random."""
    groups, mean = product.b.size[0], product.grouped_rows / product.b.size[0]
    met = groups * (1 - (1 - 1 / groups) ** product.grouped_rows)
    if mean > 8 * height:
        return met, groups * (mean / height + 0.5)
    beyond = (math.erfc((n * height + 0.5 - mean) / math.sqrt(2 * mean)) / 2 for n in range(1, 12))
    return met, met + groups * sum(beyond)


def _turns(product: Product, share: float) -> float:
    """The number of a grouped product's tiles is only known roughly."""
    return share + 0.5 if product.grouping and share > 2 else math.ceil(share)
