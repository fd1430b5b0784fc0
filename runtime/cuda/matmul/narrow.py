"""The kernel for a few rows of 8-bit codes, whose time goes to reading the weights."""

from qgen.runtime.cuda.matmul import codes, swapped
from qgen.runtime.cuda.matmul.skeleton import Box, Matmul
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

HEADERS, SPLITS = (swapped.HEADER, "matmul_narrow"), swapped.SPLITS
refusal, cluster, grid, shared_bytes = codes.refusal, swapped.cluster, swapped.grid, codes.ring_bytes


def _tiles(rows: int, columns: int, stages: int) -> Tiles:
    return swapped.tiles_of(rows, columns, codes.DEPTH, stages)


SHAPES = {
    _tiles(16, 64, 10): (1.76, 0.01, 0.12, 0.44, 1.58),
    _tiles(16, 64, 6): (2.05, 0.01, 0.19, 0.44, 0.79),
    _tiles(16, 128, 4): (3.61, 0, 0.3, 0.04, 1.61),
    _tiles(32, 64, 6): (2.08, 0, 0.22, 0.58, 1.01),
    _tiles(64, 64, 6): (1.35, 0.03, 0.21, 0.83, 0.92),
    _tiles(128, 128, 6): (1.23, 0.37, 0.16, 2.36, 1.22),
}
TUNABLE = (*SHAPES, _tiles(64, 128, 8))


def candidates(product: Product) -> list[Tiles]:
    return swapped.candidates(product, TUNABLE) if product.group_rows <= 512 else []


def boxes(tiles: Tiles) -> tuple[Box, Box]:
    return (tiles.rows, codes.DEPTH), (tiles.columns, codes.DEPTH)


def chosen(matmul: Matmul) -> tuple[str, str]:
    shape = f"{matmul.tiles.columns // 64}, {matmul.tiles.stages}, {str(matmul.method.promotes).lower()}"
    text = f"""{codes.declarations(matmul)}
{swapped.chosen(matmul, f"NarrowSteps<A, B, Mma, {shape}>")}"""
    return text, "{{a, a_sizes}, {b, b_sizes}}"
