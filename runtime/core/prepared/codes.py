"""Recognising what a scheme's codes are from their values alone, whatever the spec calls them.

Repacking may renumber the codes. Evenly spaced values then become unsigned integers, and those of any small
float become its bits, so that neither needs a lookup.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qgen.dsl.ir.decoding import Decoding

TOLERANCE = 2.0**-21
"""A table's entries were rounded to fp32."""
WIDEST_EXPONENT = 5
"""That of fp16."""


@dataclass(frozen=True)
class Codes:
    """Looked up in tables, unless a subclass says otherwise."""

    tables: tuple[tuple[float, ...], ...]
    """By the new code, in units of `step`. They have 0 where a code is not a finite number."""
    step: float
    renumbered: tuple[int, ...]
    """Each stored code's new one."""

    @property
    def largest(self) -> float:
        return max(abs(value) for table in self.tables for value in table) or 1.0


@dataclass(frozen=True)
class Integers(Codes):
    """Each value is `code - zero`."""

    zero: float


@dataclass(frozen=True)
class Floats(Codes):
    """A sign, an exponent and a mantissa. The unit is the least subnormal."""

    exponent: int
    mantissa: int


def values_of(decoding: Decoding, bits: int) -> list[tuple[float, ...]]:
    return [t if isinstance(t, tuple) else tuple(map(t.value, range(1 << bits))) for t in decoding.tables]


@functools.cache
def codes_of(decoding: Decoding, bits: int) -> Codes:
    tables = values_of(decoding, bits)
    if len(tables) == 1:
        is_product = decoding.offset is None and not decoding.shifts
        if found := _integers(tables[0]) or (is_product and _floats(tables[0], bits)):
            return found
    finite = [[value if math.isfinite(value) else 0.0 for value in table] for table in tables]
    step = 2.0 ** math.frexp(max(abs(value) for table in finite for value in table))[1]
    return Codes(
        tuple(tuple(value / step for value in table) for table in finite), step, tuple(range(1 << bits))
    )


def _integers(values: Sequence[float]) -> Integers | None:
    rising = sorted(set(filter(math.isfinite, values)))
    if len(rising) < 2:
        return None
    span = rising[-1] - rising[0]
    step = span / round(span / min(high - low for low, high in itertools.pairwise(rising)))
    lowest = round(-2 * rising[0] / step) / 2
    for zero in sorted({lowest, len(values) / 2}, key=lambda zero: zero != len(values) / 2):
        table = tuple(code - zero for code in range(len(values)))
        exact = 256 if zero % 1 == 0 else 128  # in bf16
        if max(abs(zero), abs(table[-1])) <= exact and (renumbered := _matched(values, table, step)):
            return Integers((table,), step, renumbered, zero)
    return None


def _floats(values: Sequence[float], bits: int) -> Floats | None:
    step = min((abs(value) for value in values if math.isfinite(value) and value), default=1.0)
    for exponent in range(1, min(bits - 1, WIDEST_EXPONENT) + 1):
        mantissa = bits - 1 - exponent
        fields = (divmod(code, 1 << mantissa) for code in range(1 << bits - 1))
        sizes = [float((1 << mantissa) + low << high - 1 if high else low) for high, low in fields]
        table = [*sizes, *(-size for size in sizes)]
        if renumbered := _matched(values, table, step):
            used = {new for new, value in zip(renumbered, values, strict=True) if math.isfinite(value)}
            finite = tuple(value * (code in used) for code, value in enumerate(table))
            if max(map(abs, finite)) < 2.0 ** (30 + mantissa):  # fp16's top exponent is not for numbers
                return Floats((finite,), step, renumbered, exponent, mantissa)
    return None


def _matched(values: Sequence[float], table: Sequence[float], step: float) -> tuple[int, ...] | None:
    """A code of `table` for each of `values`, and its own where that will do. Any will do for NaN."""
    free, found = defaultdict(list), {}
    for code, value in enumerate(table):
        free[value].append(code)
    for code, value in enumerate(values):
        if math.isfinite(value):
            nearest = round(2 * value / step) / 2
            if not free[nearest] or abs(nearest * step - value) > TOLERANCE * abs(value):
                return None
            found[code] = code if code in free[nearest] else free[nearest][0]
            free[nearest].remove(found[code])
    left = iter(sorted(code for codes in free.values() for code in codes))
    return tuple(found[code] if code in found else next(left) for code in range(len(values)))
