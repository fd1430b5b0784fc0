"""`feedback.in_turn` as one Triton kernel, in which each program takes a few rows through all the columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, BATCH = 8, 128
"""The latter is the most columns that it takes."""


@triton.jit(do_not_specialize=["count", "rows"])
def _in_turn(
    columns: tl.tensor,
    aims: tl.tensor,
    values: tl.tensor,
    shares: tl.tensor,
    errors: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    CODES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, code = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS),
        tl.arange(0, COLUMNS),
        tl.arange(0, CODES),
    )
    live = row < rows
    held = tl.load(aims + column[:, None] * rows + row, (column < count)[:, None] & live, 0.0)
    j = 0
    while j < count:
        aim = tl.sum(tl.where(column[:, None] == j, held, 0.0), 0)
        table = tl.load(values + (j * CODES + code[:, None]) * rows + row, live[None, :], 0.0)
        nearest = tl.argmin(tl.abs(table - aim), 0)
        error = tl.load(columns + j * rows + row, live, 0.0) - tl.sum(
            tl.where(code[:, None] == nearest, table, 0.0), 0
        )
        error = tl.where(tl.abs(error) < float("inf"), error, 0.0)
        tl.store(errors + j * rows + row, error, live)
        tl.store(codes + j * rows + row, nearest.to(tl.uint8), live)
        held += tl.load(shares + j * count + column, column < count, 0.0)[:, None] * error
        j += 1


def in_turn(
    columns: Tensor, aims: Tensor, values: Tensor, shares: Tensor, errors: Tensor, codes: Tensor
) -> None:
    count, choices, rows = values.shape
    with torch.cuda.device_of(values):
        _in_turn[(triton.cdiv(rows, ROWS),)](
            columns,
            aims,
            values,
            shares,
            errors,
            codes,
            count,
            rows,
            BATCH,
            choices,
            ROWS,
            num_warps=1 + (choices > 32),
        )
