"""The kernel for many rows of 8-bit codes."""

from qgen.runtime.cuda.matmul import codes
from qgen.runtime.cuda.matmul.rows import gathers_itself
from qgen.runtime.cuda.matmul.skeleton import Box, Grid, Matmul, row_blocks
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

HEADERS, SPLITS = ("matmul_direct",), (1,)
refusal = codes.refusal


def _tiles(rows: int, columns: int, stages: int, warps: int = 8) -> Tiles:
    return Tiles(rows, columns, codes.DEPTH, warps, stages, False, backend="cuda")


SHAPES = {
    _tiles(128, 64, 8): (1.85, 0.2, 0.07, 0.67),
    _tiles(128, 128, 6): (1.43, 0.35, 0.09, 0.79),
    _tiles(128, 192, 5): (1.15, 0.29, 0.35, 1.31),
    _tiles(192, 128, 4, 12): (1.36, 0.17, 0.37, 1.6),
    _tiles(256, 128, 4): (1.62, 0.54, 0.21, 2.29),
}
TUNABLE = tuple(SHAPES)


def candidates(product: Product) -> list[Tiles]:
    # Beside three warpgroups that multiply, the warps that gather fall behind.
    usable = [tiles for tiles in TUNABLE if tiles.warps == 8 or not gathers_itself(product, tiles)]
    return usable if product.group_rows > 16 else []


def cluster(tiles: Tiles) -> int:
    return 2


def grid(product: Product, tiles: Tiles, resident: int) -> Grid:
    down, across = row_blocks(product, tiles), -(-product.n // (2 * tiles.columns))
    last = down * across % resident
    halved = last if tiles.rows == 256 and 2 * last <= resident and not product.grouping else 0
    return Grid(down, across, min(down * across + halved, resident), halved)


def boxes(tiles: Tiles) -> tuple[Box, Box]:
    return (tiles.rows // 2, codes.DEPTH), (tiles.columns, codes.DEPTH)


def shared_bytes(matmul: Matmul) -> int:
    """With room for each warp's results."""
    return codes.ring_bytes(matmul) + matmul.tiles.warps * 16 * 128


def chosen(matmul: Matmul) -> tuple[str, str]:
    tiles, flags = matmul.tiles, f"{matmul.method.promotes}, {matmul.grouped}, {matmul.gathers}".lower()
    shape = f"{tiles.warps // 4}, {tiles.rows // (16 * tiles.warps)}, {tiles.stages}"
    text = f"""{codes.declarations(matmul)}
using Chosen = DirectMatmul<A, B, Mma, {matmul.result_formats}, {shape}, {flags}>;"""
    return text, "{a, a_sizes}, {b, b_sizes}"
