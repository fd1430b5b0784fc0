"""What the caller passed for an input or a field."""

import triton
import triton.language as tl

from qgen.runtime.triton.device.arithmetic import from_bits
from qgen.runtime.triton.device.dense import load_values
from qgen.runtime.triton.device.formats import decode
from qgen.runtime.triton.device.tile import load_cells


@triton.jit
def given(otherwise: tl.tensor, tile: tl.tuple, INDEX: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    GIVEN: tl.constexpr = PLAN.given[INDEX]
    if GIVEN.kind == "number":
        return from_bits(tl.zeros((1, 1, 1), tl.int32) + tile[0][GIVEN.operand])
    elif GIVEN.kind == "cells":
        return from_bits(load_cells(tile, GIVEN, PLAN))
    elif GIVEN.kind == "values":
        return decode(load_values(tile, GIVEN, PLAN), GIVEN.cast.format, PLAN)
    else:
        return otherwise
