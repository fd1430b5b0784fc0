"""Scale layouts: where the value of each block lands. Every backend reads them from here.

A layout splits a cell's row and column into digits. The low digits have fixed strides, and what remains has
a stride that is read from the tensor. Cells that only complete a digit are padding, and hold zero.
"""

import math
from typing import NamedTuple

import torch

from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field
from qgen.runtime.core import shapes
from qgen.runtime.core.dtypes import field_dtype
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Shape, round_up

Digits = tuple[tuple[int, int], ...]
"""(size, stride) of each digit, lowest first."""


def multiple(digits: Digits) -> int:
    return math.prod(size for size, _ in digits)


class Buffer(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class Layout:
    """Row-major, and the base of the others."""

    name = "row_major"
    row_digits: Digits = ()
    column_digits: Digits = ()

    def unsupported(self, field: Field) -> str | None:
        """Why `field` cannot be laid out so, if it cannot."""
        return None

    def buffer(self, field: Field, shape: Shape) -> Buffer:
        """What to allocate for `field` of a tensor of `shape`."""
        cells = shapes.cells_shape(shape, field.level)
        return Buffer(cells, shapes.contiguous_strides(cells), field_dtype(field.format))

    def adopt(self, tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor | None:
        """`tensor` viewed in the buffer's shape, or None if it holds something else."""
        fits = shapes.squeezed(tensor.shape) == shapes.squeezed(buffer.shape)
        return tensor.view(buffer.shape) if fits else None

    def strides(self, field: Field, tensor: torch.Tensor) -> tuple[int | None, int, int]:
        """The strides above the digits, in values of the field."""
        if field.level.matrices == ALL:
            return 0, tensor.stride(0), tensor.stride(0) if field.level.entries > 1 else 1
        return shapes.matrix_strides(tensor.shape, tensor.stride())


class ColumnMajor(Layout):
    name = "column_major"
    column_bytes = 1

    def buffer(self, field: Field, shape: Shape) -> Buffer:
        plain = super().buffer(field, shape)
        return self.by_columns(plain.shape, plain.dtype) if len(plain.shape) > 1 else plain

    def by_columns(self, cells: Shape, dtype: torch.dtype) -> Buffer:
        pitch = round_up(cells[-2], max(1, self.column_bytes // dtype.itemsize))
        *leading, step, _ = shapes.contiguous_strides((*cells[:-2], cells[-1], pitch))
        return Buffer(cells, (*leading, 1, step), dtype)


class TmaAligned(ColumnMajor):
    """Column-major, with each column on a 16-byte boundary."""

    name = "tma_aligned"
    column_bytes = 16


class PackedExponents(TmaAligned):
    """Four neighbouring exponent bytes of a row in one int32, and those words TMA-aligned."""

    name = "packed_ue8m0"
    column_digits = ((4, 1),)

    def unsupported(self, field: Field) -> str | None:
        if field_dtype(field.format) != torch.float8_e8m0fnu:
            return f"it needs e8m0 values, and {field.name} is stored as {field.format.name}"
        return _needs_rows(field)

    def buffer(self, field: Field, shape: Shape) -> Buffer:
        _, rows, columns = field.level.cells(*shapes.matrices_of(shape))
        return self.by_columns((*shape[:-2], rows, (columns + 3) // 4), torch.int32)

    def strides(self, field: Field, tensor: torch.Tensor) -> tuple[int | None, int, int]:
        matrix, row, column = super().strides(field, tensor)
        return None if matrix is None else 4 * matrix, 4 * row, 4 * column


class Swizzled(Layout):
    """Tiles of 128 rows by 4 columns, as Blackwell's block-scaled matmuls read them."""

    name = "swizzled_128x4"
    row_digits = ((32, 16), (4, 4))
    column_digits = ((4, 1),)

    def unsupported(self, field: Field) -> str | None:
        if field.format.bits > 8:
            return f"it needs one-byte values, and {field.name} is stored as {field.format.name}"
        return _needs_rows(field)

    def buffer(self, field: Field, shape: Shape) -> Buffer:
        _, rows, columns = field.level.cells(*shapes.matrices_of(shape))
        padded = (*shape[:-2], round_up(rows, 128), round_up(columns, 4))
        return Buffer(padded, shapes.contiguous_strides(padded), field_dtype(field.format))

    def adopt(self, tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor | None:
        # The shape of a swizzled buffer means nothing, and libraries differ in the one they give it.
        fits = tensor.is_contiguous() and tensor.numel() == math.prod(buffer.shape)
        return tensor.view(buffer.shape) if fits else None

    def strides(self, field: Field, tensor: torch.Tensor) -> tuple[int | None, int, int]:
        rows, columns = tensor.shape[-2:]
        return rows * columns, 128 * columns, 512


def _needs_rows(field: Field) -> str | None:
    if field.level.matrices == ALL or field.level.rows == ALL:
        return f"it needs a value for each row or block of rows, and {field.name} is per {field.level}"
    return None


ROW_MAJOR = Layout()
LAYOUTS = {
    each.name: each for each in (ROW_MAJOR, ColumnMajor(), TmaAligned(), PackedExponents(), Swizzled())
}


def field_layouts(variant: Variant, name: str) -> tuple[Layout, ...]:
    """The layout of each separate field. A scale layout applies to those of the block; the rest are plain."""
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ValueError(f"scale_layout must be one of {', '.join(LAYOUTS)}, not {name!r}")
    layout = LAYOUTS[name]
    of_block = [field for field in variant.separate_fields if field.level == variant.levels[0]]
    reasons = [layout.unsupported(field) for field in of_block]
    if not of_block and layout is not ROW_MAJOR:
        reasons.append("its blocks have no field that is stored on its own")
    if reason := next(filter(None, reasons), None):
        raise ValueError(f"scale_layout {name!r} does not suit {variant.scheme}: {reason}")
    return tuple(layout if field in of_block else ROW_MAJOR for field in variant.separate_fields)
