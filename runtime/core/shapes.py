"""Tensors of any rank, seen as [matrices, rows, columns]."""

import math
from collections.abc import Sequence

import torch

from qgen.dsl.ir.levels import ALL, Level

Shape = tuple[int, ...]
Triple = tuple[int, int, int]


def matrices_of(shape: Sequence[int]) -> Triple:
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading), rows, columns


def cells_shape(shape: Sequence[int], level: Level) -> Shape:
    """The shape of an array with one value for each cell of `level`."""
    _, rows, columns = level.cells(*matrices_of(shape))
    if level.matrices == ALL:
        return (rows * columns,)
    return (*shape[:-2], rows, columns) if len(shape) > 1 else (columns,)


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= torch.sym_max(size, 1)  # type: ignore[no-untyped-call]
    return tuple(reversed(strides))


def matrix_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int | None, int, int]:
    """The strides of matrices, rows and columns. The first is None if no one stride steps through them."""
    *leading, (_, row), (columns, column) = (1, 0), (1, 0), *zip(shape, strides, strict=True)
    column = column if columns > 1 else 1
    stride, span = 0, None
    for size, step in reversed([pair for pair in leading if pair[0] > 1]):
        if span is None:
            stride = step
        elif step != span:
            return None, row, column
        span = size * step
    return stride, row, column


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address, as in an expanded view."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple
