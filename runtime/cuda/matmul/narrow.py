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
    _tiles(16, 64, 10): (1.63, 0.0, 0.17, 0.52, 1.8),
    _tiles(16, 64, 6): (2.15, 0.0, 0.16, 0.56, 1.4),
    _tiles(32, 64, 6): (2.04, 0.0, 0.18, 0.7, 1.29),
    _tiles(64, 128, 8): (1.06, 0.31, 0.02, 1.14, 2.45),
    _tiles(128, 128, 6): (0.0, 0.3, 0.17, 2.69, 2.58),
}
TUNABLE = (*SHAPES, _tiles(16, 128, 4), _tiles(64, 64, 6))


def candidates(product: Product) -> list[Tiles]:
    return swapped.candidates(product, TUNABLE) if product.group_rows <= 512 else []


def boxes(tiles: Tiles) -> tuple[Box, Box]:
    return (tiles.rows, codes.DEPTH), (tiles.columns, codes.DEPTH)


def chosen(matmul: Matmul) -> tuple[str, str]:
    shape = f"{matmul.tiles.columns // 64}, {matmul.tiles.stages}, {str(matmul.method.promotes).lower()}"
    text = f"""{codes.declarations(matmul, swapped=True)}
{swapped.chosen(matmul, f"NarrowSteps<A, B, Mma, {shape}>")}"""
    return text, "{{a, a_sizes}, {b, b_sizes}}"
