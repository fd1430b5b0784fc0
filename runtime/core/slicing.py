"""Parts of quantized tensors."""

import math

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, Level
from qgen.runtime.core.dtypes import SIGNED
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import matrix_strides
from qgen.runtime.core.tensor import QuantizedTensor, assemble


def matrix_of(q: QuantizedTensor, index: int) -> QuantizedTensor:
    """A view of one matrix of a 3-D tensor."""
    fields = zip(q.variant.separate_fields, q._parts[1:], strict=True)
    parts = [part if field.level.matrices == ALL else part[index] for field, part in fields]
    return assemble(q._key, q._names, [q.codes[index], *parts], q.shape[1:], q.scale_layout)


def as_stack(q: QuantizedTensor) -> QuantizedTensor:
    """A view of a matrix as a 3-D tensor."""
    fields = zip(q.variant.separate_fields, q._parts[1:], strict=True)
    parts = [part if field.level.matrices == ALL else part[None] for field, part in fields]
    return assemble(q._key, q._names, [q.codes[None], *parts], torch.Size((1, *q.shape)), q.scale_layout)


def take_rows(q: QuantizedTensor, order: Tensor) -> QuantizedTensor:
    """A copy with each matrix's rows in this order, in the row-major layout."""
    fields, plain = q.variant.separate_fields, q.with_layout("row_major")
    if any(f.level.rows not in (1, ALL) or (f.level.matrices == ALL and f.level.rows == 1) for f in fields):
        raise ValueError(f"the rows of {q.scheme} cannot move alone, as they do not own their scales")

    def moved(part: Tensor) -> Tensor:
        return part.view(SIGNED[part.element_size()]).index_select(-2, order).view(part.dtype)

    parts = [
        part if f.level.rows == ALL else moved(part) for f, part in zip(fields, plain._parts[1:], strict=True)
    ]
    shape = torch.Size((*q.shape[:-2], len(order), q.shape[-1]))
    return assemble(q._key, q._names, [moved(q.codes), *parts], shape, "row_major")


def boundary(variant: Variant, dim: int) -> int:
    """What a cut along the last dimension (-1), the rows (-2) or any other must be a multiple of."""
    if dim < -2:
        return 1
    extents = [field.level.extents[dim] or 1 for field in variant.fields]
    whole_bytes = variant.record.span if variant.record else 8 // math.gcd(8, variant.bits)
    if variant.decoding is None:  # it may read an element's index in its block
        extents.append(variant.levels[0].extents[dim] or 1)
    return math.lcm(*extents, whole_bytes if dim == -1 else 1)


def check_runs(variant: Variant, whole: int, *parts: int) -> None:
    """That rows of these lengths are rotated in the same runs, as a row and its parts must be."""
    if (rotation := variant.rotation) and (
        odd := [n for n in parts if n and rotation.within(n) != rotation.within(whole)]
    ):
        raise ValueError(
            f"{variant.scheme} rotates rows of {whole} in runs of {math.gcd(rotation.size, whole)}, "
            f"but rows of {odd[0]} in runs of {math.gcd(rotation.size, odd[0])}"
        )


def axis_of(level: Level, dim: int) -> int | None:
    """The dimension of a field's tensor that follows `dim`, unless the level spans it."""
    if level.extents[max(dim, -3)] == ALL:
        return None
    return 0 if level.matrices == ALL else dim


def narrow(q: QuantizedTensor, dim: int, start: int, end: int) -> QuantizedTensor:
    """Between two boundaries of a tensor whose layout has no digits. `dim` is negative."""
    variant = q.variant
    if dim == -1:
        check_runs(variant, q.shape[-1], end - start, start and math.gcd(start, end - start))
    first, last = (variant.row_bytes(n) if dim == -1 else n for n in (start, end))
    parts = [q.codes.narrow(dim, first, last - first)]
    for field, part in zip(variant.separate_fields, q._parts[1:], strict=True):
        if (axis := axis_of(field.level, dim)) is not None:
            first, last = (-(-n // field.level.extents[max(dim, -3)]) for n in (start, end))
            part = part.narrow(axis, first, last - first)
        parts.append(part)
    shape = list(q.shape)
    shape[dim] = end - start
    parts = [
        part.contiguous() if matrix_strides(part.shape, part.stride())[0] is None else part for part in parts
    ]
    return assemble(q._key, q._names, parts, torch.Size(shape), q.scale_layout)
