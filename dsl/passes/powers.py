"""`log2` and `pow` as fixed sequences of fp32 operations, so that every backend gives the same bits."""

import math
from collections.abc import Sequence

from qgen.dsl.passes.graph import Graph

LOG2_TERMS = [2 / math.log(2) / n for n in (1, 3, 5, 7, 9)]
"""Of log2(m) in odd powers of (m - 1) / (m + 1)."""
EXP2_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(8)]
MOST_PRODUCTS = 8
"""A constant whole power up to this is a product."""


def _polynomial(graph: Graph, v: int, terms: Sequence[float]) -> int:
    total = graph.const(terms[-1])
    for term in reversed(terms[:-1]):
        total = graph.apply("add", graph.apply("mul", total, v), graph.const(term))
    return total


def _log2_of_magnitude(graph: Graph, v: int) -> int:
    apply, const = graph.apply, graph.const
    size, exponent = apply("abs", v), apply("exponent", v)
    significand = apply("div", size, apply("pow2_floor", v))
    is_high = apply("lt", const(math.sqrt(2)), significand)
    near_one = graph.where(is_high, apply("mul", significand, const(0.5)), significand)
    t = apply("div", apply("sub", near_one, const(1)), apply("add", near_one, const(1)))
    fraction = apply("mul", t, _polynomial(graph, apply("mul", t, t), LOG2_TERMS))
    found = apply("add", graph.where(is_high, apply("add", exponent, const(1)), exponent), fraction)
    return graph.where(apply("eq", t, t), found, exponent)


def log2(graph: Graph, v: int) -> int:
    is_negative = graph.apply("lt", v, graph.const(0))
    return graph.where(is_negative, graph.const(math.nan), _log2_of_magnitude(graph, v))


def _exp2(graph: Graph, v: int) -> int:
    apply, const = graph.apply, graph.const
    v = apply("min", apply("max", v, const(-200)), const(200))
    whole = apply("round_even", v)
    half = apply("floor", apply("mul", whole, const(0.5)))  # one power of two could overflow too soon
    rest = apply("mul", _polynomial(graph, apply("sub", v, whole), EXP2_TERMS), apply("pow2", half))
    return apply("mul", rest, apply("pow2", apply("sub", whole, half)))


def power(graph: Graph, base: int, exponent: int) -> int:
    apply, const = graph.apply, graph.const
    if (known := graph.constant(exponent)) in range(MOST_PRODUCTS + 1):
        product = const(1)
        for _ in range(int(known or 0)):
            product = apply("mul", product, base)
        return product
    size = _exp2(graph, apply("mul", exponent, _log2_of_magnitude(graph, base)))
    is_one = apply("or", apply("eq", exponent, const(0)), apply("eq", apply("abs", base), const(1)))
    size, half = graph.where(is_one, const(1), size), apply("mul", exponent, const(0.5))
    signed = graph.where(apply("eq", apply("floor", half), half), size, apply("neg", size))
    of_negative = graph.where(apply("eq", apply("floor", exponent), exponent), signed, const(math.nan))
    return graph.where(apply("lt", base, const(0)), of_negative, size)
