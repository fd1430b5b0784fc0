"""The kernels that multiply codes, and which operands suit them. Each function gives a kernel's types."""

import math

from qgen.dsl.ir.cxx import format_type, instance, level_type
from qgen.dsl.ir.formats import FloatFormat, Format, IntFormat, f32_bits
from qgen.dsl.ir.levels import Level
from qgen.runtime.core.operand import Operand, Quantized
from qgen.runtime.core.scheme import Variant
from qgen.runtime.kernels.common.cpu import traits

LONGEST_GROUP = 32


def integers(weights: Operand, activations: Operand) -> tuple[str, ...] | None:
    if not (isinstance(weights, Quantized) and isinstance(activations, Quantized)):
        return None
    ends, firsts = (weights, activations), (0, len(weights.arrays))
    mappings = [_mapping(end.variant) for end in ends]
    columns = math.gcd(LONGEST_GROUP, *(field.level.columns for end in ends for field in end.variant.fields))
    if None in mappings or columns < 4:
        return None
    group = level_type(Level(1, 1, columns))
    own, other = (
        instance("Integers", traits.generated(end.variant)[1], traits.storage(first, end), mapping, group)
        for end, first, mapping in zip(ends, firsts, mappings, strict=True)
    )
    return own, other, group


def nibbles(weights: Operand, k: int) -> tuple[object, ...] | None:
    if not isinstance(weights, Quantized) or not (decoding := (variant := weights.variant).decoding):
        return None
    values, columns = _values(variant), math.gcd(64, *(field.level.columns for field in variant.fields))
    is_direct = variant.bits == 4 and not variant.record and columns >= 16 and k % 64 == 0
    if not values or len(values) > 16 or columns < 8 or k % 32:
        return None
    table = (hex(f32_bits(value)) for value in (values * 16)[:16])
    group, shifts = level_type(Level(1, 1, columns)), bool(decoding.offset or decoding.shifts)
    return traits.generated(variant)[1], traits.storage(0, weights), group, is_direct, shifts, *table


def in_bytes(weights: Operand, k: int) -> tuple[object, ...] | None:
    if not isinstance(weights, Quantized) or not (decoding := (variant := weights.variant).decoding):
        return None
    columns, (format, *others) = math.gcd(64, k, *(f.level.columns for f in variant.fields)), decoding.tables
    if others or columns < 16 or not isinstance(format, FloatFormat | IntFormat):
        return None
    group, shifts = level_type(Level(1, 1, columns)), bool(decoding.offset or decoding.shifts)
    is_direct, stored = variant.bits == 8 and not variant.record, traits.storage(0, weights)
    return traits.generated(variant)[1], stored, group, is_direct, shifts, format_type(format)


def _values(variant: Variant) -> list[float] | None:
    """Those of the codes, if there is one table and it is finite."""
    if variant.decoding is None or len(variant.decoding.tables) > 1:
        return None
    [table] = variant.decoding.tables
    values = [table.value(code) for code in range(1 << variant.bits)] if isinstance(table, Format) else table
    return list(values) if all(map(math.isfinite, values)) else None


def _mapping(variant: Variant) -> str | None:
    values, decoding = _values(variant), variant.decoding
    if not (values and decoding) or decoding.offset or decoding.shifts:
        return None
    finest = max(float(value).as_integer_ratio()[1] for value in values)
    whole = [int(value * finest) for value in values]
    low, high = min(whole), max(whole)
    if low < -128 or high > 127:
        return None
    described, flip = (1 - finest.bit_length(), low, high), whole.index(low)
    if whole == [(code ^ flip) + low for code in range(len(whole))]:
        return instance("Mapping", *described, flip)
    return instance("Mapping", *described, 0, *(whole * 16)[:16]) if len(whole) <= 16 else None
