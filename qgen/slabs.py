"""Quantizing a large tensor a few rows at a time. On the CPU that keeps the temporaries in the cache."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qgen import sharding
from qgen.dsl.ir.levels import ALL, TENSOR
from qgen.runtime.core import slicing
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme, Variant
from qgen.runtime.core.tensor import QuantizedTensor, empty, laid_out
from qgen.runtime.ops.convert import dequantize, quantize

SLAB = 1 << 18
ARCH = "sm90"
"""Files hold a scheme's usual branch, whichever GPU writes them."""


def _cuts(x: Matrix, *variants: Variant) -> list[tuple[int, int]]:
    rows = x.shape[-2]
    own = [x.variant] if isinstance(x, QuantizedTensor) else []
    unit = math.lcm(*(level.rows or 1 for variant in (*own, *variants) for level in variant.levels))
    step = -(-SLAB * rows // max(1, x.shape.numel()) // unit) * unit if x.device.type == "cpu" else rows
    return [(start, min(start + step, rows)) for start in range(0, rows, max(1, step))]


def _rows(x: Matrix, start: int, end: int, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x[..., start:end, :].float() if x.dtype == torch.float64 else x[..., start:end, :]
    if isinstance(x, ReorderedTensor):
        return dequantize(ReorderedTensor(slicing.narrow(x.stored, -2, start, end), x.order), dtype)
    return dequantize(slicing.narrow(x, -2, start, end), dtype)


def _plain_layout(x: Matrix) -> Matrix:
    return x if isinstance(x, Tensor) else laid_out(x)


def slabs(x: Matrix, dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
    """Its values. `dtype` is that of a quantized tensor's."""
    x = _plain_layout(x)
    return (_rows(x, *cut, dtype) for cut in _cuts(x))


def values(x: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return (
        torch.cat(list(slabs(x, dtype)), -2) if len(x.shape) > 1 and x.shape.numel() else dequantize(x, dtype)
    )


def parts_alone(variant: Variant) -> bool:
    try:
        shared = sharding.shared_fields(variant)
    except ValueError:
        return False
    tall = {level for level in variant.levels if ALL in (level.rows, level.matrices)}
    return tall <= {TENSOR} and all(field.name in shared for field in variant.fields if field.level == TENSOR)


def quantized(
    x: Matrix, scheme: Scheme, arch: str | None = ARCH, given: dict[str, Any] | None = None
) -> QuantizedTensor:
    """The bytes that `quantize` or `requantize` gives."""
    x, given = _plain_layout(x), given or {}
    out = empty(scheme, x.shape, device=x.device, arch=arch)
    cuts = _cuts(x, out.variant)
    if len(cuts) < 2 or not parts_alone(out.variant):
        return quantize(_rows(x, 0, x.shape[-2], torch.float32), scheme, arch=arch, out=out, **given)
    if sharding.shared_fields(out.variant) and not given:
        given = sharding.tensor_scales(slabs(x), scheme, arch=arch)
    for cut in cuts:
        quantize(_rows(x, *cut, torch.float32), scheme, arch=arch, out=slicing.narrow(out, -2, *cut), **given)
    return out
