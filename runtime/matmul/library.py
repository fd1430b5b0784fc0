"""The products that PyTorch's own kernels run faster than qgen's."""

from collections.abc import Callable

import torch
from torch import Tensor

from qgen.dsl.formats import F32
from qgen.dsl.levels import ROW, TENSOR, Level
from qgen.runtime.job import Job, Operand, Quantized
from qgen.runtime.matmul.method import E4M3
from qgen.runtime.matmul.product import Product
from qgen.runtime.shapes import Triple, contiguous_strides
from qgen.runtime.tensor import QuantizedTensor

LEAST_ROWS = {"sm90": 512}
"""From so many rows of a, `torch._scaled_mm` was measured to be faster."""


def scaled_mm(product: Product) -> Callable[..., None] | None:
    """For two contiguous e4m3 matrices, both scaled by rows or both as a whole."""
    a, out, bias = product.a, product.out, product.bias
    level, rows = _level(a), a.size[0] * a.size[1]
    if (
        level is None
        or level != _level(product.b)
        or rows < LEAST_ROWS.get(str(a.arch), rows + 1)
        or product.batch_invariant
        or product.b.size[0] > 1
        or product.n % 16
        or out.dtype != torch.bfloat16
        or not _is_contiguous(out.values, (*a.size[:2], product.n))
        or (bias and (bias.dtype != out.dtype or not _is_contiguous(bias.values, (1, 1, product.n))))
    ):
        return None

    def run(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, sums: None, out: Tensor) -> None:
        codes, scales = a.codes.view(rows, -1), (a._parts[1].view(-1, 1), b._parts[1].view(1, -1))
        weights = b.codes.view(product.n, -1).T
        torch._scaled_mm(codes, weights, *scales, bias, out_dtype=out.dtype, out=out.view(rows, -1))

    return run


def _level(job: Job) -> Level | None:
    source = job.source
    if not isinstance(source, Quantized) or not (source.variant.linear and source.variant.linear.bare):
        return None
    variant, field = source.variant, source.variant.fields[0]
    if (variant.formats, field.format, len(variant.fields), variant.record) != ((E4M3,), F32, 1, None):
        return None
    sizes = job.size, field.level.cells(*job.size)
    dense = job.size[2] % 16 == 0 and all(map(_is_contiguous, source.operands, sizes))
    return field.level if dense and field.level in (ROW, TENSOR) else None


def _is_contiguous(operand: Operand, size: Triple) -> bool:
    wanted = zip(size, operand.strides, contiguous_strides(size), strict=True)
    return operand.address == 0 and all(found == stride for extent, found, stride in wanted if extent > 1)
