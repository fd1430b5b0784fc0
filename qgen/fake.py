"""Rounding a tensor through a scheme, for training."""

from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.ops.convert import dequantize, quantize


def fake_quantize(
    x: Tensor, scheme: Scheme | str, *, backend: str | None = None, arch: str | None = None, **given: Any
) -> Tensor:
    """`x` quantized and read back in its dtype. The gradient passes straight through, even where it clips."""
    check_tensor(x, "x")
    q = quantize(x.detach(), scheme, backend=backend, arch=arch, **given)
    rounded = dequantize(q, x.dtype, backend=backend, arch=arch)
    return _StraightThrough.apply(x, rounded) if x.requires_grad else rounded


class _StraightThrough(torch.autograd.Function):
    """`x + (rounded - x).detach()` would round twice more."""

    @staticmethod
    def forward(context: Any, x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
