"""The skeleton for FP8 or INT8 codes, which go from memory to the tensor cores as they are."""

from qgen.dsl.formats import FloatFormat, Format
from qgen.dsl.levels import ALL
from qgen.runtime.cuda.matmul.skeleton import Box, Matmul
from qgen.runtime.job import Quantized
from qgen.runtime.matmul import method as methods
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

HEADER, PERSISTENT, SPLITS, DEPTH, BLOCK_ROWS = "matmul_direct", True, (1,), 128, 128
LEAST_ROWS = 128


def _tiles(rows: int, columns: int, stages: int) -> Tiles:
    return Tiles(rows, columns, DEPTH, 8, stages, False, backend="cuda")


SHAPES = {_tiles(128, 64, 8): 0.36, _tiles(128, 128, 6): 0.56, _tiles(256, 128, 4): 1.0}
"""With the time of each on an H100, relative to the largest."""
TUNABLE = (*SHAPES, _tiles(256, 64, 5))


def refusal(product: Product) -> str | None:
    if product.grouping:
        return "a grouped product needs 16-bit values by 4-bit codes"
    method = methods.choose(product, product.a.arch)
    for stored, side in ((product.a.source, method.a), (product.b.source, method.b)):
        if (
            not isinstance(stored, Quantized)
            or not methods.holds_as_is(stored.variant, side)
            or side.corrects
        ):
            return "it needs FP8 or INT8 codes in both operands, and no zero point"
        if side.format.bits != 8 or side.group % DEPTH or methods.has_table_field(stored.variant):
            return f"it needs codes of one family, and scales shared by multiples of {DEPTH} along K"
    assert isinstance(product.b.source, Quantized)
    if method.b.group != ALL and any(
        field.level.rows % BLOCK_ROWS for field in product.b.source.variant.fields
    ):
        return f"b may have scales along K only for blocks of {BLOCK_ROWS} rows"
    return None


def candidates(product: Product) -> list[Tiles]:
    return [tiles for tiles in TUNABLE if tiles.rows < 2 * max(product.rows, 128)]


def cluster(tiles: Tiles) -> int:
    return 2


def grid(product: Product, tiles: Tiles) -> tuple[int, int]:
    return -(-product.rows // tiles.rows), -(-product.n // (2 * tiles.columns))


def cost(product: Product, tiles: Tiles, resident: int, processors: int) -> float:
    down, across = grid(product, tiles)
    # The tall tile slows down where its rows have many scales each.
    slowed = tiles.rows > 128 and product.k > 4096 and methods.choose(product, product.a.arch).a.group != ALL
    return -(-down * across // resident) * SHAPES[tiles] * (1.2 if slowed else 1)


def boxes(tiles: Tiles) -> tuple[Box, Box]:
    return (tiles.rows // 2, DEPTH), (tiles.columns, DEPTH)


def shared_bytes(matmul: Matmul) -> int:
    """The stages with their barriers, and each warp's results."""
    tiles = matmul.tiles
    return tiles.stages * ((tiles.rows + tiles.columns) * DEPTH + 16) + 8 * 32 * tiles.columns


def _spelled(format: Format) -> str:
    return f"e{format.exponent}m{format.mantissa}" if isinstance(format, FloatFormat) else "s8"


def chosen(matmul: Matmul) -> tuple[str, str]:
    method, tiles = matmul.method, matmul.tiles
    a, b = (
        f"Scales<Plan{n}, {str(side.group != ALL).lower()}>" for n, side in enumerate((method.a, method.b))
    )
    family = "INTEGER" if method.a.format == methods.INT8 else "FLOAT"
    shape = f"{tiles.rows // 128}, {tiles.stages}, {str(method.promotes).lower()}"
    types = f"{_spelled(method.a.format)}.{_spelled(method.b.format)}"
    text = f"""QG_{family}_PRODUCT(Mma, {tiles.columns}, "{types}")
using Chosen = DirectMatmul<{a}, {b}, Mma, {matmul.result_formats}, {shape}>;"""
    return text, "{a, a_sizes}, {b, b_sizes}"
