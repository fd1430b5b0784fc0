"""Rounding the columns in turn, each aiming to make up for the errors of those before it.

With the Hessian as `V @ V.T` and `V` upper triangular, the loss is the norm of `errors @ V`. A column of
that has the errors only up to its own, so no inverse is needed. The columns that matter most go first.
"""

import torch
from torch import Tensor

from qgen.calibrated.fields import Frozen
from qgen.runtime.jit import backends

DAMPINGS = (0.01, 0.1, 1.0, 10.0)
"""Shares of the mean diagonal. A later one is for a Hessian that is not positive with the earlier."""
BATCH, TABLE_VALUES = 128, 1 << 25
UNREACHED = 1e-5
"""A column that takes less of any other's error keeps the codes that its scheme gave it."""


def importance(hessian: Tensor) -> Tensor:
    diagonal = hessian.diagonal().clamp(min=0)
    return diagonal + DAMPINGS[0] * diagonal.mean() if diagonal.any() else diagonal + 1


def _factor(hessian: Tensor) -> tuple[Tensor, Tensor | None, bool]:
    """The order, the share of each column's error that each later one takes, and whether that was hard."""
    rising = hessian.diagonal().argsort(stable=True)
    permuted = hessian[rising[:, None], rising]
    diagonal, mean = permuted.diagonal().clone(), hessian.diagonal().mean()
    for damping in DAMPINGS if mean > 0 else ():
        permuted.diagonal().copy_(diagonal + damping * mean)
        lower, failure = torch.linalg.cholesky_ex(permuted)
        if not failure:
            shares = lower.div_(lower.diagonal().clone()).flip(0, 1).fill_diagonal_(0)
            return rising.flip(0), shares, damping != DAMPINGS[0]
    return rising, None, True


def sweep(weight: Tensor, hessian: Tensor, frozen: Frozen, matrix: int) -> bool:
    """Replaces one matrix's codes. Returns whether its Hessian could not be used as it is."""
    order, shares, is_fallback = _factor(hessian)
    if shares is None:
        return is_fallback
    columns, fixed = (
        weight.T[order].contiguous(),
        torch.stack(shares.aminmax(dim=0)).abs().amax(0) < UNREACHED,
    )
    errors, codes = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    batch = max(8, min(BATCH, TABLE_VALUES // (len(weight) << frozen.variant.bits)))
    has_fixed = torch.nn.functional.pad(fixed, (0, -len(fixed) % batch)).view(-1, batch).any(1).tolist()
    run = in_turn
    if weight.is_cuda and not backends.BACKENDS["triton"].unavailable(weight.device):
        from qgen.calibrated.kernel import in_turn as run
    for start, has_any in zip(range(0, len(order), batch), has_fixed, strict=True):
        own = slice(start, start + batch)
        aims = torch.addmm(columns[own], shares[:start, own].T, errors[:start])
        values = frozen.values(matrix, order[own], fixed[own] if has_any else None)
        run(columns[own], aims, values, shares[own, own].contiguous(), errors[own], codes[own])
    frozen.codes[matrix].T[order] = codes
    return is_fallback


def in_turn(
    columns: Tensor, aims: Tensor, values: Tensor, shares: Tensor, errors: Tensor, codes: Tensor
) -> None:
    """Fills `errors` and `codes`, of [columns, rows]. `values` is [columns, codes, rows]."""
    for j, (column, table) in enumerate(zip(columns, values, strict=True)):
        nearest = (table - aims[j]).abs_().min(0, keepdim=True).indices
        codes[j] = nearest[0]
        torch.sub(column, table.gather(0, nearest)[0], out=errors[j]).nan_to_num_(0, 0, 0)
        aims[j + 1 :].addr_(shares[j, j + 1 :], errors[j])
