"""Some columns of a cache as a `CacheTile`: where its codes and fields lie, and their cheapest decoding."""

import math
from dataclasses import dataclass, replace

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.formats import BF16, F16, FloatFormat
from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field
from qgen.dsl.ir.records import CODES
from qgen.runtime.core.operand import Array, Plain, Quantized
from qgen.runtime.core.prepared.codes import Codes, codes_of, values_of
from qgen.runtime.kernels.attention.problem import Columns
from qgen.runtime.kernels.common.cuda.traits import scheme_type
from qgen.runtime.kernels.gemm.method import E4M3, E5M2, needs_tables
from qgen.runtime.kernels.gemm.prepared.decoders import Facts, facts_type, pairs

TOKENS = 16
BF16_LIFT = 66
"""Nothing bounds a cache's scales, so they get the middle of the range: 2^-59 to 2^62."""
FP8_TYPES = {E4M3: "E4M3", E5M2: "Float<5, 2, 15, Specials::ieee>"}


class Unsupported(Exception):
    pass


@dataclass(frozen=True)
class CacheTile:
    declarations: str
    code_bytes: int
    term_bytes: int = 0
    table_bytes: int = 0


def tile(
    name: str, columns: Columns, width: int, first_array: int, query: FloatFormat, transposed: bool
) -> CacheTile:
    """`width` of the columns are a warp's."""
    cache = columns.cache
    bits = cache.variant.bits if isinstance(cache, Quantized) else 8 * cache.dtype.itemsize
    if bits not in (2, 4, 8, 16) or width % 16 or width * bits % 128 or columns.first % width:
        raise Unsupported("it needs codes of 2, 4, 8 or 16 bits, in heads of whole vectors")
    _check_aligned(cache.arrays[0], 16)
    traits: Facts = {"bits": bits, "width": width, "first": columns.first, "array": first_array}
    code_bytes = TOKENS * 16 * (width * bits // 128 | 1)
    if isinstance(cache, Plain):
        traits |= {"offset": 0, "group": width, "words": 0, "flipped": 0, "unit": 1.0}
        return CacheTile(_spelled(name, traits, {"Kind": "PlainPairs"}, query, transposed, []), code_bytes)

    variant, decoding = cache.variant, cache.variant.decoding
    if decoding is None or len(decoding.tables) > 1 or needs_tables(variant):
        raise Unsupported("it needs one format that decodes as (code - offset) * scale + shift")
    group = math.gcd(width, *(field.level.columns for field in variant.fields))
    if group % (32 // bits) or (group % (128 // bits) and 128 // bits % group):
        raise Unsupported("it needs groups of whole words")
    spans = group == width and not decoding.shifts
    decoding = replace(decoding, scale_bits=0) if spans else decoding
    # Exact codes go as fp16, which also keeps more bits of the weights.
    format = F16 if spans and (decoding.offset is None or decoding.offset.bits <= 8) else query
    codes, [values] = codes_of(decoding, bits), values_of(decoding, bits)
    flipped, declared = codes.renumbered[0], ""
    if any(new != code ^ flipped for code, new in enumerate(codes.renumbered)):
        codes, flipped = Codes((tuple(codes.tables[0][new] for new in codes.renumbered),), codes.step, ()), 0
    kind, entries, facts = pairs(codes, decoding, bits, format, 256)
    if not all(map(math.isfinite, values)):
        code = FP8_TYPES.get(decoding.tables[0])  # type: ignore[arg-type]
        if code is None or decoding.offset or decoding.shifts:
            raise Unsupported("it needs codes that are all numbers, or FP8")
        kind, entries, flipped, codes = "Fp8Pairs", 0, 0, replace(codes, step=1.0)
        facts = {"scaled": not spans, "words": int(not spans), "unit": 0, "mantissa": 0}
        declared = f"  using Code = {code};\n"
    if kind == "ValueTable":
        raise Unsupported("it needs tables of at most 16 values, with no offset")
    unit, words = int(facts["unit"]), int(facts["words"])
    lift = facts["scaled"] * (min(unit, BF16_LIFT) if format == BF16 else unit + round(math.log2(codes.step)))
    traits |= {
        "offset": _placed(cache, CODES, bits, columns)[0],
        "group": group,
        "words": words,
        "spans": spans,
    }
    traits |= {
        "flipped": f"{0xFFFFFFFF // ((1 << bits) - 1) * flipped}u",
        "lift": lift,
        "unit": codes.step * 2.0 ** (unit - int(lift)),
    }
    types = {"Scheme": scheme_type(variant), "Kind": instance(kind, format.name.upper(), f"{name}Facts")}
    fields = [_field(cache, field, first_array, columns) for field in variant.fields]
    text = facts_type(f"{name}Facts", facts, codes if entries else None, declared) + _spelled(
        name, traits, types, format, transposed, fields
    )
    held = (
        words.bit_length()
        if kind != "IntegerPairs"
        else {"Zero::constant": 1, "Zero::whole": 2, "Zero::nearest": 3}[str(facts["zero_kind"])]
    )
    return CacheTile(text, code_bytes, 2 * TOKENS * (width // group) * held * bool(words), 128 * entries)


def _check_aligned(array: Array, size: int) -> None:
    steps = [step * array.itemsize for step in (*array.strides[:2], array.outer)]
    if array.strides[2] != 1 or math.gcd(size, array.address, *steps) < size or max(steps) >= 1 << 32:
        raise Unsupported("it needs a cache whose heads are contiguous and aligned")


def _placed(cache: Quantized, source: str, bits: int, columns: Columns) -> tuple[int, int]:
    """The first byte of a source in its record, and the bytes from one value to the next."""
    if (record := cache.variant.record) is None:
        return 0, 0
    [(low, width, (first, *rest)), *more] = [(p.low, p.width, p.positions) for p in record.pieces_of(source)]
    is_run = all(position == first + bits * i for i, position in enumerate(rest, 1))
    if (
        more
        or (low, width) != (0, bits)
        or not is_run
        or first % (128 if source == CODES else bits)
        or record.span != columns.head_size
    ):
        raise Unsupported("it needs one record for each head, whose codes and fields are aligned runs")
    return first // 8, bits // 8


def _field(cache: Quantized, field: Field, first_array: int, columns: Columns) -> str:
    bits, separate = field.format.bits, cache.variant.separate_fields
    if field in separate:
        array = cache.arrays[index := 1 + separate.index(field)]
        _check_aligned(replace(array, strides=(*array.strides[:2], 1)), array.itemsize)
        place = 0, array.strides[2] * array.itemsize, array.itemsize
    elif bits in (8, 16, 32):
        index, place = 0, (*_placed(cache, field.name, bits, columns), bits // 8)
    else:
        raise Unsupported("it needs a record's fields to be whole bytes")
    return instance(
        "CachedField", first_array + index, *place, bits, field.level.columns, field.level.matrices == ALL
    )


def _spelled(
    name: str, traits: Facts, types: dict[str, str], format: FloatFormat, transposed: bool, fields: list[str]
) -> str:
    types = types | {"Format": format.name.upper(), "Mma": f"{name}Mma"}
    usings = "".join(f"  using {alias} = {each};\n" for alias, each in types.items())
    tile = instance("CacheTile", f"{name}Traits", transposed, *fields)
    return f"""QG_HALF_WARP_MMA({name}Mma, "{format.name}.{format.name}")
{facts_type(f"{name}Traits", traits, None, usings)}using {name} = {tile};
"""
