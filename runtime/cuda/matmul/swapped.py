"""What the kernels share whose weights are the tensor cores' left operand."""

from collections.abc import Iterable
from dataclasses import replace

from qgen.runtime.cuda.matmul.skeleton import Grid, Matmul, row_blocks
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

HEADER, SPLITS = "matmul_swapped", (1, 2, 3, 4)


def tiles_of(rows: int, columns: int, depth: int, stages: int) -> Tiles:
    return Tiles(rows, columns, depth, columns // 16, stages, True, backend="cuda")


def candidates(product: Product, tunable: Iterable[Tiles]) -> list[Tiles]:
    rows = min(128, max(16, product.group_rows))
    splits = SPLITS if (product.grouped_rows or product.rows) <= 512 else (1, 2)
    return [
        replace(tiles, splits=n) for tiles in tunable if rows // 2 <= tiles.rows <= 2 * rows for n in splits
    ]


def cluster(tiles: Tiles) -> int:
    return tiles.splits


def grid(product: Product, tiles: Tiles, resident: int) -> Grid:
    """A cluster that shares out K has one tile."""
    down, across = row_blocks(product, tiles), -(-product.n // tiles.columns)
    return Grid(down, across, down * across if tiles.splits > 1 else min(down * across, resident))


def chosen(matmul: Matmul, steps: str) -> str:
    return f"""using Steps = {steps};
using Chosen = SwappedMatmul<Steps, {matmul.result_formats}, {str(matmul.grouped).lower()}>;"""
