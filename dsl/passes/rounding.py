"""Rounding modes, in terms of the nearest-even cast that is all a program has.

Each mode moves the number exactly onto the value that it calls for. The cast then only saturates.
"""

import math
from fractions import Fraction
from itertools import pairwise

from qgen.dsl.ir.formats import F32, Cast, FloatFormat, Format, IntFormat, TableFormat, f32_at_most
from qgen.dsl.ir.program import Op
from qgen.dsl.passes.graph import Graph

_INTEGRAL: dict[str, Op] = {
    "nearest_away": "round_away",
    "toward_zero": "trunc",
    "up": "ceil",
    "down": "floor",
}


def round_to(graph: Graph, value: int, format: Format, mode: str) -> int:
    if format == F32:
        return value
    if mode != "nearest_even":
        if isinstance(format, IntFormat):
            value = graph.apply(_INTEGRAL[mode], value)
        elif isinstance(format, TableFormat):
            value = _onto_table(graph, value, format, mode)
        elif format.zero:
            value = _onto_float(graph, value, format, mode)
        elif mode != "nearest_away":  # Between two powers of two, the even significand is the larger.
            value = _onto_power(graph, value, format, mode)
    return graph.round(value, Cast.to(format))


def round_randomly(graph: Graph, value: int, format: Format, noise: int) -> int:
    """To either neighbour, with a chance that grows with its nearness."""
    apply, const = graph.apply, graph.const
    if format == F32:
        return value
    if isinstance(format, FloatFormat) and _dithers(format):
        moved = graph.add("dither", value, noise, detail=Cast(format, format.min, format.max))
        if format.specials == "ieee":
            moved = graph.where(apply("eq", apply("abs", value), const(math.inf)), value, moved)
    else:
        if isinstance(format, IntFormat):
            below, above = apply("floor", value), apply("ceil", value)
            share = apply("sub", value, below)
        else:
            below, above = (round_to(graph, value, format, mode) for mode in ("down", "up"))
            share = apply("div", apply("sub", value, below), apply("sub", above, below))
        moved = graph.where(apply("lt", apply("sub", const(0.5), noise), share), above, below)
    return graph.round(moved, Cast.to(format))


def _dithers(format: FloatFormat) -> bool:
    """Whether fp32 holds each of its values plus any noise, and a number whose last bit is its step."""
    return format.signed and 0 < format.mantissa <= 6 and format.min_exponent > -100 and format.max < 2.0**100


def _onto_float(graph: Graph, value: int, format: FloatFormat, mode: str) -> int:
    apply, const = graph.apply, graph.const
    binade = apply("max", apply("pow2_floor", value), const(2.0**format.min_exponent))
    step = apply("mul", binade, const(2.0**-format.mantissa))
    # A step above 1 could make the quotient of a tiny number underflow to zero.
    coarse = format.min_exponent > format.mantissa and mode in ("up", "down")
    steps = apply("div", apply(_INTEGRAL[mode], value) if coarse else value, step)
    moved = apply("mul", apply(_INTEGRAL[mode], steps), step)
    return graph.where(apply("lt", apply("abs", value), const(format.max)), moved, value)


def _onto_power(graph: Graph, value: int, format: FloatFormat, mode: str) -> int:
    apply, zero = graph.apply, graph.const(0.0)
    positive: Op = "pow2_ceil" if mode == "up" else "pow2_floor"
    if not format.signed:
        return apply(positive, apply("max", value, zero))
    negative = apply("neg", apply("pow2_ceil" if mode == "down" else "pow2_floor", value))
    moved = graph.where(apply("lt", zero, value), apply(positive, value), value)
    return graph.where(apply("lt", value, zero), negative, moved)


def _onto_table(graph: Graph, value: int, format: TableFormat, mode: str) -> int:
    values = sorted(set(format.values))
    moved = graph.const(values[0])
    for below, above in pairwise(values):
        threshold = graph.const(_last_to_take(Fraction(below), Fraction(above), mode))
        moved = graph.where(graph.apply("lt", threshold, value), graph.const(above), moved)
    return graph.where(graph.apply("ne", value, value), value, moved)


def _last_to_take(below: Fraction, above: Fraction, mode: str) -> float:
    """The largest fp32 number that rounds to `below` rather than to its neighbour `above`."""
    sliver = Fraction(1, 2**200)
    if mode == "nearest_away":
        middle = (below + above) / 2
        return f32_at_most(middle if middle < 0 else middle - sliver)
    if mode == "up" or (mode == "toward_zero" and above <= 0):
        return float(below)
    return f32_at_most((0 if mode == "toward_zero" and below < 0 else above) - sliver)
