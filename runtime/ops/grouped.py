"""The grouped matmul: each group of rows has its own weights, and only the device knows its size."""

from dataclasses import replace

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.operand import Matrix, indices
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.kernels.gemm.problem import GemmProblem, Grouping, Routes
from qgen.runtime.ops import launchers, products, rotation
from qgen.runtime.ops.library import op
from qgen.runtime.ops.products import name_of


def grouped_matmul(
    a: Matrix,
    b: Matrix,
    counts: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of a's rows by its own matrix of b, as `matmul` would, with no wait for the device.

    Args:
        a: [rows, K], with the groups one after another, and zeros as the result of any rows after them;
            or a masked batch, [groups, rows, K], whose rows beyond their count are not written: a new
            result has zeros there.
        b: [groups, N, K].
        counts: the rows of each group, as int32 or int64. They are clamped to those that exist.
    """
    out = products.result(a, _result_shape(a, b), out_dtype, out, masked=len(a.shape) == 3)
    _grouped_matmul(a, b, counts, backend, arch, out)
    return out


@op("out")
def _grouped_matmul(
    a: Matrix, b: Matrix, counts: Tensor, backend: str | None, arch: str | None, out: Tensor
) -> None:
    indices(counts, "counts", a.device, 1)
    if len(counts) != b.shape[0]:
        raise ValueError(f"counts must have an entry for each of {b.shape[0]} groups, not {len(counts)}")
    multiply_groups(a, b, Routes(counts.contiguous(), {}), out, backend, arch)


def _result_shape(a: Matrix, b: Matrix) -> tuple[int, ...]:
    products.check_operands(a, b)
    if len(a.shape) not in (2, 3) or len(b.shape) != 3 or a.shape[:-2] not in ((), b.shape[:1]):
        reason = "b must be [groups, N, K], and a [rows, K] or [groups, rows, K]"
    elif not (reason := products.mismatch(a, b)):
        return (*a.shape[:-1], b.shape[1])
    raise ValueError(f"cannot multiply a, {name_of(a)}, by b, {name_of(b)}: {reason}")


def multiply_groups(
    a: Matrix, b: Matrix, routes: Routes, out: Tensor, backend: str | None, arch: str | None
) -> None:
    _multiply(*rotation.alike(a, b, True, backend, arch), routes, out, backend, arch)


def _multiply(
    a: Matrix, b: Matrix, routes: Routes, out: Tensor, backend: str | None, arch: str | None
) -> None:
    settings = "grouped", backend, arch, launchers.describe(b), launchers.describe(routes.counts)
    if (run := launchers.find(key := (settings, *map(launchers.describe, (a, out, *routes[2:]))))) is None:
        run = launchers.make(key, _bind, a, b, routes, out, backend, arch)
    run(a, b, out, None, None, routes)


def _bind(
    a: Matrix, b: Matrix, routes: Routes, out: Tensor, backend: str | None, arch: str | None
) -> tuple[launchers.Resize, bool]:
    def again(a: Matrix, b: Matrix, out: Tensor, bias: None, sums: None, routes: Routes) -> None:
        _multiply(a, b, routes, out, backend, arch)

    return products.bind(describe(a, b, routes, out, arch), a, b, backend, again)


def describe(a: Matrix, b: Matrix, routes: Routes, out: Tensor, arch: str | None) -> GemmProblem:
    masked, (gathers, scatters, weighs) = len(a.shape) == 3, (route is not None for route in routes[2:])
    shared = isinstance(a, QuantizedTensor) and any(f.level.rows not in (1, ALL) for f in a.variant.fields)
    if shared and not masked:
        raise ValueError(f"{name_of(a)} shares scales among blocks of rows, which groups would cut through")
    repeats, rest = divmod(out.shape[-2], a.shape[-2] or 1)
    assert not rest, "each row of a must stand for as many grouped rows"
    grouping = Grouping(masked, routes.counts.element_size(), gathers, scatters, weighs, repeats)
    return replace(products.describe(a, b, None, None, out, arch, False), grouping=grouping)
