"""The kernel for 16-bit activations and 4-bit weights, which a table decodes in registers."""

import math

import torch

from qgen.dsl.formats import IntFormat
from qgen.dsl.levels import ALL
from qgen.dsl.program import Field
from qgen.runtime.cuda import source
from qgen.runtime.cuda.matmul import swapped
from qgen.runtime.cuda.matmul.skeleton import MOST_SHARED_BYTES, Box, Matmul
from qgen.runtime.job import Quantized
from qgen.runtime.kernel import Storage
from qgen.runtime.matmul.method import has_table_field
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.scheme import Variant

HEADERS, SPLITS = (swapped.HEADER, "matmul_lookup"), swapped.SPLITS
LEAST_GROUP, LONGEST_GROUP, TABLE_BYTES = 16, 256, 32 << 10
cluster, grid, _tiles = swapped.cluster, swapped.grid, swapped.tiles_of

SHAPES = {
    _tiles(16, 64, 256, 4): (1.38, 0.17, 0.27, 0.43, 1.15),
    _tiles(16, 128, 128, 6): (1.77, 0.19, 0.31, 0.61, 1.27),
    _tiles(16, 192, 256, 5): (1.38, 1.01, 0.04, 0.69, 1.52),
    _tiles(32, 64, 256, 3): (1.05, 0.18, 0.32, 0.73, 1.02),
    _tiles(32, 192, 256, 4): (1.12, 1.21, 0, 1.15, 1.19),
    _tiles(64, 128, 128, 6): (1.51, 0.59, 0.04, 1.15, 1.17),
    _tiles(64, 256, 128, 5): (1.4, 1.21, 0.07, 1.27, 1.49),
    _tiles(128, 128, 128, 4): (1.28, 0.71, 0.1, 2.34, 1.1),
    _tiles(128, 256, 128, 3): (1.47, 1.46, 0.0, 4.09, 1.28),
}
TUNABLE = (*SHAPES, _tiles(16, 128, 256, 3))


def refusal(product: Product) -> str | None:
    stored = product.b.source
    if product.a.dtype.itemsize != 2 or not isinstance(stored, Quantized) or stored.variant.bits != 4:
        return "it needs FP8 or INT8 codes in both operands, or 16-bit values by 4-bit codes"
    variant = stored.variant
    offset = _offset(variant)
    whole = offset is None or all(
        isinstance(f, IntFormat) and f.bits <= 8 for f in (offset.format, *variant.formats)
    )
    if variant.linear is None or variant.record or not whole or has_table_field(variant):
        return "it needs dense codes that decode as (code - offset) * scale, with a small integer offset"
    if not _values(variant, product.a.dtype).isfinite().all():
        return f"it needs codes that are finite in {product.a.dtype}"
    return (
        f"it needs scales shared by multiples of {LEAST_GROUP} along K"
        if _group(variant) < LEAST_GROUP
        else None
    )


def _offset(variant: Variant) -> Field | None:
    return next(
        (field for field in variant.fields if variant.linear and field.name == variant.linear.offset), None
    )


def _group(variant: Variant) -> int:
    return math.gcd(LONGEST_GROUP, *(field.level.columns for field in variant.fields))


def _values(variant: Variant, dtype: torch.dtype) -> torch.Tensor:
    """Of the 16 codes, less an offset that is a number."""
    assert variant.linear is not None
    offset = variant.linear.offset if isinstance(variant.linear.offset, float) else 0
    return torch.tensor(
        [variant.formats[0].value(code) - offset for code in range(16)], dtype=dtype, device="cpu"
    )


def candidates(product: Product) -> list[Tiles]:
    return swapped.candidates(product, TUNABLE)


def boxes(tiles: Tiles) -> tuple[Box, Box]:
    return (tiles.rows, 128), (tiles.columns, tiles.depth // 2)


def _variant(matmul: Matmul) -> Variant:
    assert isinstance(matmul.b.source, Storage)
    return matmul.b.source.variant


def _ring(matmul: Matmul) -> tuple[int, int]:
    """As many of the stages as fit, and the bytes of each with its scales and barriers."""
    tiles, variant = matmul.tiles, _variant(matmul)
    scales = tiles.columns * max(1, tiles.depth // _group(variant)) * (4 if _offset(variant) else 2)
    size = tiles.depth * (2 * tiles.rows + tiles.columns // 2) + scales + 16
    return min(tiles.stages, (MOST_SHARED_BYTES - TABLE_BYTES) // size), size


def shared_bytes(matmul: Matmul) -> int:
    return math.prod(_ring(matmul)) + TABLE_BYTES


def chosen(matmul: Matmul) -> tuple[str, str]:
    tiles, variant, dtype = matmul.tiles, _variant(matmul), matmul.a.dtype
    assert variant.linear is not None
    spanning = [f for f in variant.fields if f.name in variant.linear.factors and f.level.columns == ALL]
    left_out, offset = sum(1 << variant.fields.index(field) for field in spanning), _offset(variant)

    def read(field: Field) -> str:
        return f"b.field<{variant.fields.index(field)}>(row, column)"

    values = ", ".join(f"{bits % 2**64:#018x}" for bits in _values(variant, dtype).view(torch.int64).tolist())
    subtracted, factor = read(offset) if offset else "0.0f", " * ".join(map(read, spanning)) or "1.0f"
    format, name = source.FORMATS[dtype], source.FORMATS[dtype].lower()
    shape = f"{tiles.columns // 64}, {tiles.depth}, {_ring(matmul)[0]}"
    text = f"""using B = Scales<Plan1, true>;

struct Codes {{
  static constexpr int group = {_group(variant)}, spanning = {bin(left_out)};
  static constexpr bool has_offset = {str(bool(offset)).lower()};
  static QG_FN u32 value(u32 code) {{ return among(code, {values}); }}
  static QG_FN float scale(const B& b, u32 row, u32 column) {{ return b.at<spanning>(row, column); }}
  static QG_FN float offset(const B& b, u32 row, u32 column) {{ return {subtracted}; }}
  static QG_FN float factor(const B& b, u32 row, u32 column) {{ return {factor}; }}
}};

QG_REGISTER_PRODUCT(Mma, {tiles.rows}, "{name}.{name}")
{swapped.chosen(matmul, f"LookupSteps<B, Codes, Mma, {format}, {shape}>")}"""
    return text, "{{}, {b, b_sizes}}"
