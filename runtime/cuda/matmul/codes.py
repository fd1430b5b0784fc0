"""What the two kernels for FP8 or INT8 codes share. Those go from memory to the tensor cores as they are."""

from qgen.dsl.formats import FloatFormat, Format
from qgen.dsl.levels import ALL
from qgen.runtime.cuda.matmul.skeleton import Matmul
from qgen.runtime.job import Quantized
from qgen.runtime.matmul import method as methods
from qgen.runtime.matmul.product import Product

DEPTH, BLOCK_ROWS = 128, 128


def refusal(product: Product) -> str | None:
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


def ring_bytes(matmul: Matmul) -> int:
    """The stages, with their scales and barriers."""
    tiles, method = matmul.tiles, matmul.method
    chunks = 3 if method.b.group != ALL and tiles.columns == 192 else 1
    scales = 0 if method.a.group == method.b.group == ALL else 4 * tiles.rows * chunks
    return tiles.stages * ((tiles.rows + tiles.columns) * DEPTH + scales + 16)


def declarations(matmul: Matmul) -> str:
    """Of the types `A`, `B` and `Mma`."""
    a, b, tiles = matmul.method.a, matmul.method.b, matmul.tiles
    types = ".".join(_spelled(side.format) for side in ((b, a) if tiles.swapped else (a, b)))
    family = "INTEGER" if a.format == methods.INT8 else "FLOAT"
    return f"""using A = Scales<Plan0, {str(a.group != ALL).lower()}>;
using B = Scales<Plan1, {str(b.group != ALL).lower()}>;
QG_{family}_PRODUCT(Mma, {tiles.rows if tiles.swapped else tiles.columns}, "{types}")"""


def _spelled(format: Format) -> str:
    return f"e{format.exponent}m{format.mantissa}" if isinstance(format, FloatFormat) else "s8"
