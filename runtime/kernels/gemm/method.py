"""How a pair of arrays reaches the tensor cores."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from qgen.dsl.ir.formats import BF16, F16, F32, FloatFormat, Format, IntFormat
from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.program import Field
from qgen.dsl.passes import fold
from qgen.runtime.core.archs import features
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.operand import Operand, Plain, Quantized
from qgen.runtime.core.scheme import Variant
from qgen.runtime.kernels.gemm.problem import GemmProblem

INT8 = IntFormat("int8", 8, True)
E4M3, E5M2 = FloatFormat("e4m3", 4, 3, 7, "nan"), FloatFormat("e5m2", 5, 2, 15, "ieee")
E4M3_FNUZ = FloatFormat("e4m3fnuz", 4, 3, 8, "fnuz")
E2M1 = FloatFormat("e2m1", 2, 1, 1, "none")
E8M0 = FloatFormat("e8m0", 8, 0, 127, "nan", signed=False, zero=False)

LONGEST_INTEGER_SUM = (1 << 17) - 1
"""So many products of int8 values fit int32."""
LEAST_GROUP = {8: 32, 16: 64}
"""By the bits of the multiplied values: a smaller group is cheaper to decode than to scale afterwards."""


@dataclass(frozen=True)
class Side:
    mode: Literal["plain", "codes", "decoded", "block scaled"]
    """Codes are multiplied as they are, less any narrow offset, and their scales apply to the sums."""
    format: Format
    """What the tensor cores are given."""
    group: int = ALL
    """How many codes along K share their scales."""
    corrects: bool = False
    """It has a zero point that is too wide to subtract, so the sums are corrected for it."""

    @property
    def normalizes(self) -> bool:
        """Whether each step's values are brought into the format's range by a power of two."""
        return self.mode == "decoded" and self.format == F16


@dataclass(frozen=True)
class Method:
    a: Side
    b: Side
    promotes: bool
    """Each step's sum is scaled and added in fp32, rather than accumulated by the tensor cores."""

    @property
    def longest_step(self) -> int:
        """Along K: the largest power of two that no group's boundary crosses, or ALL."""
        groups = [
            side.group & -side.group for side in (self.a, self.b) if side.mode == "codes" and side.group
        ]
        return min(groups, default=ALL)


def choose(problem: GemmProblem, target: str | None) -> Method:
    """`target` is the architecture to compile for, or None for Triton's interpreter."""
    first, second = _sides(problem.a, problem.stored_b, target, problem.arch)
    if first.mode != "codes" and second.mode != "codes":
        return Method(first, second, first.normalizes or second.normalizes)
    # Tensor cores keep fewer bits than fp32 of a running FP8 sum.
    drifts = first.format.bits == 8 and (first.format != INT8 or problem.k > LONGEST_INTEGER_SUM)
    return Method(first, second, drifts or bool(first.group or second.group))


def _sides(a: Operand, b: Operand, *archs: str | None) -> tuple[Side, Side]:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        if all(features(arch).block_scaled_mma for arch in archs) and (
            native := _block_scaled(a.variant, b.variant)
        ):
            return native
        for formats in ((INT8,), fp8_formats(*archs), (BF16,)):
            first, second = (_as_codes(end.variant, formats) for end in (a, b))
            if first and second and not (first.corrects and second.corrects):
                return first, second
    elif len(formats := tuple({VALUE_FORMATS[end.dtype] for end in (a, b) if isinstance(end, Plain)})) == 1:
        return _beside_plain(a, formats[0]), _beside_plain(b, formats[0])
    return _beside_plain(a, F32), _beside_plain(b, F32)


def _beside_plain(end: Operand, format: Format) -> Side:
    if isinstance(end, Plain):
        return Side("plain", format)
    return (_as_codes(end.variant, (format,)) if format.bits == 16 else None) or Side("decoded", format)


def fp8_formats(*archs: str | None) -> tuple[Format, ...]:
    """Those that all of `archs` can multiply. The interpreter and the CPU, which are None, can do any."""
    known = [features(arch).fp8_mma for arch in archs if arch]
    formats = (E4M3, E5M2, E4M3_FNUZ) if known else (E4M3, E5M2)
    return tuple(format for format in formats if all(format.name in own for own in known))


@functools.cache
def _as_codes(variant: Variant, formats: tuple[Format, ...]) -> Side | None:
    """With the first of `formats` that holds every code exactly, if one does."""
    linear, [own, *_] = variant.linear, variant.formats
    if linear is None or variant.record or unit_code(variant) is None:
        return None
    group = math.gcd(*(field.level.columns for field in variant.fields))
    offsets: list[float] = [linear.offset] if isinstance(linear.offset, float) else []
    stored = found.format if (found := offset_field(variant)) else None
    if stored is not None and not isinstance(stored, IntFormat):
        return None
    for format in formats:
        if group and group & -group < LEAST_GROUP[format.bits]:
            continue
        if own == format and (offsets == [0] or (format == INT8 and stored is not None)):
            return Side("codes", format, group, corrects=stored is not None)
        if stored is None or stored.bits <= 8:
            differences = {
                code - offset for code in _values(own) for offset in offsets or _values(stored or own)
            }
            if all(
                fold.holds(format, v) or (format.bits == 16 and not math.isfinite(v)) for v in differences
            ):
                return Side("codes", format, group)
    return None


def holds_as_is(variant: Variant, side: Side) -> bool:
    """Whether the codes lie in memory as the tensor cores take them."""
    unshifted = side.corrects or (variant.linear is not None and variant.linear.offset == 0)
    return side.mode != "decoded" and variant.formats[0] == side.format and unshifted


def multiplies_as_stored(a: Variant, b: Variant, arch: str | None) -> bool:
    """Whether the tensor cores take both operands' codes from where they lie, which no repacking betters."""
    if features(arch).block_scaled_mma and _block_scaled(a, b):
        return True
    for formats in ((INT8,), fp8_formats(arch)):
        first, second = _as_codes(a, formats), _as_codes(b, formats)
        if first and second and holds_as_is(a, first) and holds_as_is(b, second):
            return not (first.group % 128 or second.group % 128)
    return False


def needs_tables(variant: Variant) -> bool:
    """Whether its scales may need a table in shared memory, which only some kernels fill."""
    return variant.decoding is None or bool(variant.decoding.lookups)


def _values(format: Format) -> list[float]:
    return [format.value(code) for code in range(1 << format.bits)]


def offset_field(variant: Variant) -> Field | None:
    return next((f for f in variant.fields if variant.linear and f.name == variant.linear.offset), None)


def constant_offset(variant: Variant) -> float:
    """Zero where the offset is stored."""
    assert variant.linear is not None
    return variant.linear.offset if isinstance(variant.linear.offset, float) else 0


def unit_code(variant: Variant) -> int | None:
    """The bits of the code that decodes to the scale itself, where a stored offset is zero."""
    wanted, values = 1 + constant_offset(variant), _values(variant.formats[0])
    return values.index(wanted) if wanted in values else None


def _block_scaled(a: Variant, b: Variant) -> tuple[Side, Side] | None:
    """Blackwell multiplies these with their block scales."""
    kinds = {(E8M0, 32): (E4M3, E5M2, E2M1), (E4M3, 16): (E2M1,)}
    for (scale, group), elements in kinds.items():
        if all(v.formats[0] in elements and _has_block_scale(v, scale, group) for v in (a, b)):
            return Side("block scaled", a.formats[0], group), Side("block scaled", b.formats[0], group)
    return None


def _has_block_scale(variant: Variant, format: Format, group: int) -> bool:
    fine = [field for field in variant.fields if field.level.columns != ALL]
    if variant.linear is None or variant.linear.offset != 0 or variant.record or len(fine) != 1:
        return False
    [own] = fine
    return (own.format, own.level) == (format, Level(1, 1, group)) and own.name in variant.linear.factors
