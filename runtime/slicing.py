"""Parts of quantized tensors."""

import torch
from torch import Tensor

from qgen.dsl.levels import ALL
from qgen.runtime.dtypes import SIGNED
from qgen.runtime.tensor import QuantizedTensor, assemble


def matrix_of(q: QuantizedTensor, index: int) -> QuantizedTensor:
    """A view of one matrix of a 3-D tensor."""
    fields = zip(q.variant.separate_fields, q._parts[1:], strict=True)
    parts = [part if field.level.matrices == ALL else part[index] for field, part in fields]
    return assemble(q._key, q._names, [q.codes[index], *parts], q.shape[1:], q.scale_layout)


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
