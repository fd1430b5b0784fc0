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
    _tiles(16, 64, 10): (1.76, 0.02, 0.17, 0.44, 1.46),
    _tiles(16, 64, 6): (2.55, 0, 0.2, 0.46, 0.69),
    _tiles(32, 64, 6): (2.27, 0.01, 0.21, 0.6, 0.92),
    _tiles(64, 128, 8): (1.48, 0.28, 0.08, 1.07, 1.38),
    _tiles(128, 128, 6): (1.26, 0.29, 0.16, 2.58, 1.28),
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
