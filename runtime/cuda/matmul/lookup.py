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
    _tiles(16, 64, 256, 4): (1.4, 0.13, 0.29, 0.67, 1.17),
    _tiles(16, 128, 256, 3): (2.12, 0.42, 0.53, 0.68, 1.25),
    _tiles(16, 128, 128, 6): (1.9, 0.21, 0.31, 0.6, 1.35),
    _tiles(16, 192, 256, 5): (1.54, 1.04, 0.04, 0.65, 1.57),
    _tiles(32, 64, 256, 3): (1.26, 0.23, 0.29, 0.62, 1.02),
    _tiles(32, 192, 256, 4): (1.13, 1.21, 0, 0.96, 1.38),
    _tiles(64, 128, 128, 6): (1.43, 0.6, 0.05, 1.0, 1.18),
    _tiles(64, 256, 128, 5): (1.4, 1.17, 0.12, 1.22, 1.57),
    _tiles(128, 128, 128, 4): (1.36, 0.7, 0.12, 2.09, 1.14),
    _tiles(128, 256, 128, 3): (1.43, 1.48, 0, 3.86, 1.42),
}
TUNABLE = tuple(SHAPES)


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


def _slice(matmul: Matmul) -> int:
    """As much of K as there are registers to decode at once. A spill in this loop is costly."""
    rows, groups = matmul.tiles.rows, matmul.tiles.columns // 64
    if (rows, groups) == (128, 4):
        return 32
    most = {1: matmul.tiles.depth, 3: 128}.get(groups, 64)
    return max(64, most // 2) if matmul.grouped and rows > 16 else most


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
    shape = f"{tiles.columns // 64}, {tiles.depth}, {_slice(matmul)}, {_ring(matmul)[0]}"
    text = f"""using B = Scales<Plan1, true>;

struct Codes {{
  static constexpr int group = {_group(variant)}, spanning = {bin(left_out)};
  static constexpr float largest = {max(1.0, _values(variant, dtype).abs().max().item())};
  static constexpr bool has_offset = {str(bool(offset)).lower()};
  static QG_FN u32 value(u32 code) {{ return among(code, {values}); }}
  static QG_FN float scale(const B& b, u32 row, u32 column) {{ return b.at<spanning>(row, column); }}
  static QG_FN float offset(const B& b, u32 row, u32 column) {{ return {subtracted}; }}
  static QG_FN float factor(const B& b, u32 row, u32 column) {{ return {factor}; }}
}};

QG_REGISTER_PRODUCT(Mma, {tiles.rows}, "{name}.{name}")
{swapped.chosen(matmul, f"LookupSteps<B, Codes, Mma, {format}, {shape}>")}"""
    return text, "{{}, {b, b_sizes}}"
