"""Rounding a weight for the inputs that it will meet: GPTQ's error feedback, for any scheme."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.calibrated import feedback, ranges
from qgen.calibrated.fields import Frozen
from qgen.runtime.core import arithmetic
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.rotation import rotation_of


def quantize_calibrated(
    weight: Tensor, scheme: Scheme | str, hessian: Tensor, fit_scales: bool = True, **options: Any
) -> QuantizedTensor:
    """An ordinary tensor of the scheme, whose products with inputs `X` are near the weight's.

    Args:
        weight: [N, K], or [experts, N, K].
        hessian: `X.T @ X`, as [K, K] or with one for each expert. Its scale does not matter.
        fit_scales: also search each block's range.
        options: those of `quantize`, such as `arch` or a given scale.
    """
    check_tensor(weight, "weight")
    check_tensor(hessian, "hessian")
    if weight.ndim not in (2, 3):
        raise ValueError(f"weight must be [N, K] or [experts, N, K], not {list(weight.shape)}")
    if unfit := sorted({"out", "valid_rows"} & set(options)):
        raise TypeError(f"quantize_calibrated takes no {unfit[0]}")
    square = (weight.shape[-1],) * 2
    if hessian.shape not in (square, (*weight.shape[:-2], *square)) or not hessian.is_floating_point():
        wanted = f"floats of shape {list(square)} for a weight of {list(weight.shape)}"
        raise ValueError(f"hessian must be {wanted}, not {hessian.dtype} {list(hessian.shape)}")
    each = hessian.expand(len(weight) if weight.ndim == 3 else 1, *square).unbind()
    q, fallbacks = rounded(weight, scheme, each, fit_scales, **options)
    if fallbacks:
        warnings.warn(f"{fallbacks} of {len(each)} Hessians were empty or needed more damping", stacklevel=2)
    return q


@torch.no_grad()
def rounded(
    weight: Tensor, scheme: Scheme | str, hessians: Sequence[Tensor], fit_scales: bool = True, **options: Any
) -> tuple[QuantizedTensor, int]:
    """Also how many of the matrices' Hessians could not be used as they are. Each is asked for twice."""
    q = quantize(weight, scheme, **options)
    if not weight.numel():
        return q, 0
    if not all(end.isfinite() for end in weight.aminmax()):
        raise ValueError("the weight holds NaN or Inf")
    rotation = rotation_of(q)

    def rotated(v: Tensor) -> Tensor:
        return arithmetic.rotate(v.float(), rotation) if rotation else v.float()

    def hessian(matrix: int) -> Tensor:
        own = hessians[matrix].to(weight.device)
        if not (largest := torch.stack(own.aminmax()).abs().max()).isfinite():
            raise ValueError("the Hessian holds NaN or Inf")
        return rotated(rotated(own / largest if largest else own).T)

    values = rotated(weight).reshape(-1, *weight.shape[-2:])
    if fit_scales:
        importance = torch.stack([feedback.importance(hessian(i)) for i in range(len(values))])[:, None]
        q = ranges.fitted(weight, values, importance, q, options)
    frozen, fallbacks = Frozen(q), 0
    for matrix, own in enumerate(values):
        fallbacks += feedback.sweep(own, hessian(matrix), frozen, matrix)
    return frozen.tensor(), fallbacks
