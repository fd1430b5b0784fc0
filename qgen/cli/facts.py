"""A scheme's properties in words, for `list` and `show`."""

import math

import qgen
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import round_up

SIDE = 4096
BITS_MEANING = f"Bits per value count codes and fields as stored, for a tensor of about {SIDE} x {SIDE}."


def bits_per_value(variant: Variant) -> str:
    rows = math.lcm(*(level.rows for level in variant.levels if level.rows != ALL))
    spans = [level.columns for level in variant.levels if 0 < level.columns <= SIDE]
    columns = math.lcm(*spans, variant.record.span if variant.record else 1)
    shape = round_up(SIDE, rows), round_up(SIDE, columns)
    q = qgen.empty(variant.scheme, shape, device="meta", arch=next(iter(variant.archs), None))
    return f"{8 * q.nbytes / math.prod(shape):.2f}"


def code_format(variant: Variant) -> str:
    return " or ".join(format.name for format in variant.formats)
