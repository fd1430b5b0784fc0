"""Codebooks: tables that a tensor or each row has in memory."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import infinity, negated
from qgen.runtime.kernels.common.triton.formats import decode, without_nan
from qgen.runtime.kernels.common.triton.tile import cell_address, cells


@triton.jit
def entry(
    codes: tl.tensor, tile: tl.tuple, BOOK: tl.constexpr, FORMAT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    matrix, row, column, exists, _ = cells(tile, BOOK.level, CONFIG)
    bits = tl.load(cell_address(tile, BOOK, matrix, row, column + codes, CONFIG), exists, 0)
    return decode(bits.to(tl.int32), FORMAT, CONFIG)


@triton.jit
def nearest(
    v: tl.tensor,
    tile: tl.tuple,
    BOOK: tl.constexpr,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Clamping first keeps a huge value from being equally far from all."""
    low = tl.broadcast_to(infinity(), (BOOK.level.shape[0], 1, 1))
    high = negated(low)
    for code in range(SIZE):
        value = entry(code, tile, BOOK, FORMAT, CONFIG)
        low, high = tl.where(value < low, value, low), tl.where(value > high, value, high)
    held = without_nan(v, False)
    held = tl.where(held < low, low, held)
    held = tl.where(held > high, high, held)
    codes, least = tl.zeros(held.shape, tl.int32), tl.broadcast(infinity(), held)[0]
    for code in range(SIZE):
        distance = tl.abs(held - entry(code, tile, BOOK, FORMAT, CONFIG))
        codes, least = tl.where(distance < least, code, codes), tl.where(distance < least, distance, least)
    return codes
