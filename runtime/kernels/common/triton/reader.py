"""The tile reader: an operand's codes and fields, for its scheme's generated code to decode."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qgen.runtime.kernels.common.triton.dense import load_dense
from qgen.runtime.kernels.common.triton.records import load_placed
from qgen.runtime.kernels.common.triton.tile import load_cells


@triton.jit
def follow_stream(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Waits for the stream's earlier work, then lets the next kernel start its own preamble."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_part(tile: tl.tuple, INDEX: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The input's codes for index 0, and else a field."""
    PART: tl.constexpr = CONFIG.input.parts[INDEX]
    if PART.kind == "cells":
        return load_cells(tile, PART, CONFIG)
    elif PART.kind == "constant":
        return tl.full((1, 1, 1), PART.bits, tl.int32)
    elif PART.kind == "dense":
        return load_dense(tile, PART, CONFIG)
    else:
        return load_placed(tile, CONFIG.input.records, PART, CONFIG)


@triton.jit
def whole_tile(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(v, (CONFIG.element.shape[0], CONFIG.element.shape[1], CONFIG.chunk))
