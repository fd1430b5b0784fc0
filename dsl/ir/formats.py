"""Number formats as data: what each bit pattern means. Everything else about a format is derived."""

import math
import struct
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Literal

Specials = Literal["ieee", "nan", "fnuz", "none"]


def f32(value: float) -> float:
    """`value` rounded to fp32."""
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def f32_bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0])


def f32_at_most(value: Fraction | int) -> float:
    """The largest fp32 value that does not exceed `value`."""
    nearest = f32(float(value))
    if nearest <= value:
        return nearest
    below = f32_bits(nearest) - 1 if nearest > 0 else f32_bits(-abs(nearest)) + 1
    return float(struct.unpack("f", struct.pack("I", below))[0])


@dataclass(frozen=True)
class FloatFormat:
    """Sign, exponent and mantissa.

    `specials` says which patterns are not numbers: "ieee" gives the top exponent to Inf and NaN, "nan" gives
    only the all-ones magnitude to NaN, "fnuz" gives it the pattern of -0, and "none" has neither.
    A format without `zero` (e8m0) has no mantissa, and its lowest exponent is an ordinary one.
    """

    name: str = field(compare=False)
    exponent: int
    mantissa: int
    bias: int
    specials: Specials
    signed: bool = True
    zero: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exponent + self.mantissa

    @property
    def min_exponent(self) -> int:
        """That of the smallest normal value."""
        return self.zero - self.bias

    @property
    def max_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa, "nan": 1}.get(self.specials, 0)
        return (1 << (self.exponent + self.mantissa)) - 1 - reserved

    @property
    def nan_code(self) -> int | None:
        """The one pattern that a stored NaN has."""
        magnitudes = 1 << (self.exponent + self.mantissa)
        return {"none": None, "fnuz": magnitudes}.get(self.specials, magnitudes - 1)

    @cached_property
    def max(self) -> float:
        return self.value(self.max_code)

    @property
    def min(self) -> float:
        return -self.max if self.signed else self.value(0)

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, 1 << (self.exponent + self.mantissa))
        sign = -1.0 if negative else 1.0
        exponent, fraction = divmod(magnitude, 1 << self.mantissa)
        if magnitude > self.max_code:
            return sign * math.inf if self.specials == "ieee" and fraction == 0 else math.nan
        if code == self.nan_code:
            return math.nan
        if exponent == 0 and self.zero:
            return sign * math.ldexp(fraction, self.min_exponent - self.mantissa)
        return sign * math.ldexp(fraction + (1 << self.mantissa), exponent - self.bias - self.mantissa)


@dataclass(frozen=True)
class IntFormat:
    """Unsigned or two's complement."""

    name: str = field(compare=False)
    bits: int
    signed: bool = True

    @property
    def max(self) -> float:
        """The largest value that fp32 also holds."""
        return f32_at_most((1 << (self.bits - self.signed)) - 1)

    @property
    def min(self) -> float:
        return -float(1 << (self.bits - 1)) if self.signed else 0.0

    def value(self, code: int) -> float:
        negative = self.signed and code >> (self.bits - 1)
        return f32(code - (1 << self.bits) if negative else code)


@dataclass(frozen=True)
class TableFormat:
    """Code `i` means `values[i]`: finite fp32 values in any order. Codes past the end mean NaN."""

    name: str = field(compare=False)
    values: tuple[float, ...]

    @property
    def bits(self) -> int:
        return max(1, (len(self.values) - 1).bit_length())

    @property
    def max(self) -> float:
        return max(self.values)

    @property
    def min(self) -> float:
        return min(self.values)

    def value(self, code: int) -> float:
        return self.values[code] if code < len(self.values) else math.nan

    @cached_property
    def ranked(self) -> tuple[int, ...]:
        """The lowest code of each distinct value, by rising value."""
        return tuple(self.values.index(value) for value in sorted(set(self.values)))

    @cached_property
    def thresholds(self) -> tuple[float, ...]:
        """A number above exactly `n` of these is nearest to code `ranked[n]`; a tie takes the lower code."""
        found = []
        for below, above in pairwise(self.ranked):
            middle = (Fraction(self.values[below]) + Fraction(self.values[above])) / 2
            found.append(f32_at_most(middle if below < above else middle - Fraction(1, 2**200)))
        return tuple(found)


Format = FloatFormat | IntFormat | TableFormat

F32 = FloatFormat("f32", exponent=8, mantissa=23, bias=127, specials="ieee")
BF16 = FloatFormat("bf16", exponent=8, mantissa=7, bias=127, specials="ieee")
F16 = FloatFormat("f16", exponent=5, mantissa=10, bias=15, specials="ieee")


@dataclass(frozen=True)
class Cast:
    """Clamp to `low..high`, then round to the nearest value of `format`.

    Ties go to the even significand or integer, and to a table's lower code. NaN becomes the format's NaN, or
    what +0 becomes if it has none. Infinite bounds, which only "ieee" formats take, let infinities through;
    finite values still saturate.
    """

    format: Format
    low: float
    high: float

    @classmethod
    def to(cls, format: Format) -> "Cast":
        """The cast that clamps no further than the format does."""
        if isinstance(format, FloatFormat) and format.specials == "ieee":
            return cls(format, -math.inf if format.signed else 0.0, math.inf)
        return cls(format, format.min, format.max)
