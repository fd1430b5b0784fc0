"""Operands: where the bytes of a plain or a quantized tensor lie, for every kernel family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core import shapes
from qgen.runtime.core.dtypes import field_dtype
from qgen.runtime.core.layouts import Layout, field_layouts
from qgen.runtime.core.prepared.layout import DEPTH, ROWS, layout_of
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor

Matrix = Tensor | QuantizedTensor


@dataclass(frozen=True)
class Array:
    """One tensor's memory. Its strides, of matrices, rows and columns, count items."""

    strides: Triple
    itemsize: int
    address: int = 0
    """Its first byte's, modulo 16."""
    outer: int = 0
    """The stride of a paged cache's blocks, or of the parts of an output that a list of inputs fills."""
    pitch_items: int = 0
    """If it is column-major, the items in one element of its tensor. Its pitch may then follow the rows."""


@dataclass(frozen=True)
class Plain:
    values: Array
    dtype: torch.dtype
    scattered: tuple[tuple[int, int], ...] = ()
    """(size, stride) of each leading dimension, where no one stride steps through the matrices."""
    rotation: Rotation | None = None
    """That under which it holds its values. Only conversions heed it."""

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.values,)

    def row_bytes(self, columns: int) -> int:
        return columns * self.dtype.itemsize

    def matrix_offsets(self, device: torch.device) -> Tensor:
        """In items. They are computed on the device, so that a CUDA graph can capture them."""
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        for size, stride in self.scattered:
            offsets = offsets[..., None] + torch.arange(size, device=device) * stride
        return offsets

    def __str__(self) -> str:
        return str(self.dtype)


@dataclass(frozen=True)
class Quantized:
    variant: Variant
    layouts: tuple[Layout, ...]
    arrays: tuple[Array, ...]
    """The codes, then the separate fields."""

    @property
    def rotation(self) -> Rotation | None:
        return self.variant.rotation

    def row_bytes(self, columns: int) -> int:
        return self.variant.row_bytes(columns)

    def __str__(self) -> str:
        return self.variant.scheme.name


@dataclass(frozen=True)
class Prepared:
    """Its bytes lie as its variant's `ChunkLayout` says."""

    variant: Variant
    arrays: tuple[Array, ...] = ()

    def row_bytes(self, columns: int) -> int:
        return shapes.ceil_div(columns, DEPTH) * layout_of(self.variant).size // ROWS

    def __str__(self) -> str:
        return f"prepared {self.variant.scheme.name}"


Operand = Plain | Quantized


class Sizes(NamedTuple):
    """What may change from call to call with no other kernel: all that follows the number of tokens."""

    size: Triple
    pitches: Sequence[int] = ()
    """The last stride of each column-major field of the batched operands, unless they are as described."""


def is_column_major(strides: Sequence[int]) -> bool:
    """With a pitch that is small enough for any kernel."""
    return len(strides) > 1 and strides[-2] == 1 and 1 < strides[-1] < 1 << 26


def parts_of(x: Matrix) -> list[Tensor]:
    """A tensor for each of its operand's arrays."""
    return [x] if isinstance(x, Tensor) else x._parts


def operand_of(x: Matrix) -> Operand:
    return plain(x) if isinstance(x, Tensor) else quantized(x.variant, x.scale_layout, x._parts)


def plain(tensor: Tensor) -> Plain:
    matrix, row, column = shapes.matrix_strides(tensor.shape, tensor.stride())
    leading = zip(tensor.shape[:-2], tensor.stride(), strict=False)
    scattered = tuple(pair for pair in leading if pair[0] > 1) if matrix is None else ()
    values = Array((matrix or 0, row, column), tensor.element_size(), tensor.data_ptr() % 16)
    return Plain(values, tensor.dtype, scattered)


def quantized(variant: Variant, scale_layout: str, parts: Sequence[Tensor]) -> Quantized:
    for name, part in zip(variant.names, parts, strict=True):
        check_tensor(part, name)
    layouts, fields = field_layouts(variant, scale_layout), variant.separate_fields
    strides = [shapes.matrix_strides(parts[0].shape, parts[0].stride())]
    strides += [layout.strides(f, part) for f, layout, part in zip(fields, layouts, parts[1:], strict=True)]
    sizes = [1, *(field_dtype(field.format).itemsize for field in fields)]
    arrays: list[Array] = []
    for name, part, (matrix, row, column), size in zip(variant.names, parts, strides, sizes, strict=True):
        if matrix is None:
            raise ValueError(
                f"the leading dimensions of {name} must be steppable with one stride, and {part.stride()} "
                f"are not: pass a contiguous {name}"
            )
        items = part.element_size() // size if arrays and is_column_major(part.stride()) else 0
        arrays.append(Array((matrix, row, column), size, part.data_ptr() % 16, pitch_items=items))
    return Quantized(variant, layouts, tuple(arrays))


def indices(tensor: Tensor, argument: str, device: torch.device, rank: int) -> Array:
    """A tensor of integers that kernels read, as [matrices, columns]."""
    check_tensor(tensor, argument)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{argument} must be int32 or int64, not {tensor.dtype}")
    if tensor.ndim != rank or tensor.device != device:
        raise ValueError(
            f"{argument} must be {rank}-D on {device}, not {list(tensor.shape)} on {tensor.device}"
        )
    return Array((tensor.stride(0), 0, tensor.stride(-1)), tensor.element_size(), tensor.data_ptr() % 16)
