"""What the caller passed for an input or a field."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import from_bits
from qgen.runtime.kernels.common.triton.dense import load_values
from qgen.runtime.kernels.common.triton.formats import decode
from qgen.runtime.kernels.common.triton.tile import load_cells, load_columns


@triton.jit
def given(otherwise: tl.tensor, tile: tl.tuple, INDEX: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    GIVEN: tl.constexpr = CONFIG.given[INDEX]
    if GIVEN.kind == "number":
        return from_bits(tl.zeros((1, 1, 1), tl.int32) + tile.arrays[GIVEN.array])
    elif GIVEN.kind == "cells":
        return from_bits(load_cells(tile, GIVEN, CONFIG))
    elif GIVEN.kind == "columns":
        return from_bits(load_columns(tile, GIVEN.array, CONFIG))
    elif GIVEN.kind == "values":
        return decode(load_values(tile, GIVEN, CONFIG), GIVEN.cast.format, CONFIG)
    else:
        return otherwise
