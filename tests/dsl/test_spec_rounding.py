"""Rounding modes, against a search of each format's values in exact arithmetic."""

import math
from bisect import bisect_left, bisect_right
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from qgen.dsl.ir.formats import FloatFormat, IntFormat, TableFormat
from qgen.dsl.parse.vocabulary import MODES
from tests.dsl.support import branch, quantize, spec

EXACT_MODES = [mode for mode in MODES if mode != "stochastic"]
FORMATS = [
    "e4m3fn", "e5m2", "e4m3fnuz", "e2m1", "e8m0", "bf16", "f16", "int4", "uint3", "nf4",
    "table(3, -1, 0.5, -4, 1)", "float(3, 0)", "float(2, 1, bias=-20)", "float(3, 2, signed=false)",
    "float(3, 0, zero=false)",
]  # fmt: skip


def rounder(format, mode):
    body = f"store scale: {format} = 1; encode = 0; decode = code; store v: f32 = {format}(hi, {mode})"
    scheme = branch(spec(body, granularity="column"))
    return scheme.fields[0].format, lambda values: quantize(scheme, values)["v"]


def finite_values(format):
    """Each value, with its lowest code."""
    codes = reversed(range(1 << format.bits))
    return {format.value(code): code for code in codes if math.isfinite(format.value(code))}


def expected(format, codes, values, number, mode):
    candidates = values
    if isinstance(format, FloatFormat) and format.signed and not format.zero:
        candidates = [value for value in values if (value < 0) == (math.copysign(1, number) < 0)]
    below = candidates[max(bisect_right(candidates, number) - 1, 0)]
    above = candidates[min(bisect_left(candidates, number), len(candidates) - 1)]
    if mode.startswith("nearest"):
        excess = 2 * Fraction(number) - Fraction(below) - Fraction(above)
        if excess or below == above:
            return above if excess > 0 else below
        if mode == "nearest_away":
            return above if number >= 0 else below
        if isinstance(format, TableFormat):
            return min(below, above, key=codes.get)
        return below if Fraction(below) / (Fraction(above) - Fraction(below)) % 2 == 0 else above
    if mode == "toward_zero" and below < 0 < above:
        return above if number >= 0 else below
    return above if mode == "up" or (mode == "toward_zero" and number < 0) else below


@pytest.mark.parametrize("mode", EXACT_MODES)
@pytest.mark.parametrize("name", FORMATS)
def test_at_and_beside_every_boundary(name, mode):
    format, rounded = rounder(name, mode)
    codes = finite_values(format)
    values = sorted(codes)
    gaps = list(pairwise(values))
    if len(gaps) > 256:
        middle = len(gaps) // 2
        gaps = gaps[:4] + gaps[::509] + gaps[middle - 4 : middle + 4] + gaps[-4:]
    points = np.float32([0.0, -0.0, 3.4e38, -3.4e38, *(p for a, b in gaps for p in (a, (a + b) / 2, b))])
    beside = [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)]
    numbers = np.concatenate([points, *beside]).tolist()
    assert rounded(numbers) == [expected(format, codes, values, number, mode) for number in numbers]


@pytest.mark.parametrize("mode", EXACT_MODES)
@pytest.mark.parametrize("name", FORMATS)
def test_values_that_are_not_finite(name, mode):
    format, rounded = rounder(name, mode)
    high, low, nan = rounded([math.inf, -math.inf, math.nan])
    specials = "none" if isinstance(format, IntFormat | TableFormat) else format.specials
    assert (high, low) == ((math.inf, -math.inf) if specials == "ieee" else (format.max, format.min))
    if specials == "none":
        assert nan == rounder(name, "nearest_even")[1]([0.0])[0]
    else:
        assert math.isnan(nan)


@pytest.mark.parametrize("mode", EXACT_MODES)
def test_the_sign_of_zero(mode):
    for name, sign in [("e4m3fn", -1), ("e4m3fnuz", 1), ("int4", 1)]:
        assert math.copysign(1, rounder(name, mode)[1]([-0.0])[0]) == sign
