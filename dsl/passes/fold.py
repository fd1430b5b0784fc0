"""The operations of a program, on constants. Truth values are 1 and 0 here."""

import math
from bisect import bisect_left
from collections.abc import Callable

from qgen.dsl.ir.formats import Cast, Format, IntFormat, TableFormat, f32
from qgen.dsl.ir.program import Op


def exponent(value: float) -> float:
    if not math.isfinite(value):
        return abs(value)
    return math.frexp(value)[1] - 1 if value else -math.inf


def rounded(value: float, cast: Cast) -> float:
    format = cast.format
    if math.isnan(value):
        has_nan = not isinstance(format, IntFormat | TableFormat) and format.nan_code is not None
        return value if has_nan else rounded(0.0, cast)
    value = _pick(min, _pick(max, value, cast.low), cast.high)
    if isinstance(format, TableFormat):
        return format.values[format.ranked[bisect_left(format.thresholds, value)]]
    if isinstance(format, IntFormat):
        return float(round(value))
    if math.isinf(value):
        return value
    step = 2.0 ** (max(exponent(value), format.min_exponent) - format.mantissa)
    magnitude = min(max(round(abs(value) / step) * step, format.value(0)), format.max)
    return 0.0 if magnitude == 0 and format.specials == "fnuz" else math.copysign(magnitude, value)


def holds(format: Format, value: float) -> bool:
    """Whether `value` is one of the format's finite values."""
    return math.isfinite(value) and rounded(value, Cast.to(format)) == value


def _pick(which: Callable[..., float], a: float, b: float) -> float:
    if math.isnan(a) or math.isnan(b):
        return math.nan
    return which(a, b, key=lambda value: (value, math.copysign(1, value)))


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _integral(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda value: math.copysign(rounding(value), value) if math.isfinite(value) else value


def _pow2(value: float) -> float:
    return value if math.isnan(value) else 2.0 ** math.floor(min(max(value, -200), 128))


def _pow2_ceil(value: float) -> float:
    below = _pow2(exponent(value))
    return 2 * below if below < abs(value) else below


# A double has over twice fp32's precision, so rounding its result again gives the correctly rounded one.
_OPERATIONS: dict[Op, Callable[..., float]] = {
    "neg": lambda a: -a,
    "abs": abs,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else math.nan,
    "min": lambda a, b: _pick(min, a, b),
    "max": lambda a, b: _pick(max, a, b),
    "floor": _integral(math.floor),
    "ceil": _integral(math.ceil),
    "trunc": _integral(math.trunc),
    "round_even": _integral(round),
    "round_away": _integral(lambda a: math.floor(abs(a) + 0.5)),
    "exponent": exponent,
    "pow2": _pow2,
    "pow2_floor": lambda a: _pow2(exponent(a)),
    "pow2_ceil": _pow2_ceil,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": lambda a: not a,
}


def apply(op: Op, *values: float) -> float:
    return f32(_OPERATIONS[op](*values))
