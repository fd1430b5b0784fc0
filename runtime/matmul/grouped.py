"""The grouped matmul: each group of rows has its own weights, and only the device knows its size."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qgen.dsl.levels import ALL
from qgen.runtime import backends, calls, plans, rehearsal
from qgen.runtime.cuda import matmul as cuda
from qgen.runtime.cuda.matmul.rows import gathers_itself
from qgen.runtime.library import op
from qgen.runtime.matmul import product as products
from qgen.runtime.matmul import tuning
from qgen.runtime.matmul.op import default_for
from qgen.runtime.matmul.product import Grouping, Matrix, Product, name_of
from qgen.runtime.matmul.reference import values
from qgen.runtime.slicing import matrix_of
from qgen.runtime.tensor import QuantizedTensor

Tables = dict[int, Tensor]
"""Of the groups' blocks, by their height. Products with the same groups can share them."""


class Routes(NamedTuple):
    """Contiguous vectors. All but the first have an entry for each grouped row, which is trusted."""

    counts: Tensor
    sources: Tensor | None = None
    """Its row of a, as int32."""
    targets: Tensor | None = None
    """Its row of the result, likewise."""
    factors: Tensor | None = None
    """In fp32, to multiply its sums by."""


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
    calls.indices(counts, "counts", a.device, 1)
    if len(counts) != b.shape[0]:
        raise ValueError(f"counts must have an entry for each of {b.shape[0]} groups, not {len(counts)}")
    multiply_groups(a, b, Routes(counts.contiguous()), out, backend, arch)


def _result_shape(a: Matrix, b: Matrix) -> tuple[int, ...]:
    products.check_operands(a, b)
    if len(a.shape) not in (2, 3) or len(b.shape) != 3 or a.shape[:-2] not in ((), b.shape[:1]):
        reason = "b must be [groups, N, K], and a [rows, K] or [groups, rows, K]"
    elif not (reason := products.mismatch(a, b)):
        return (*a.shape[:-1], b.shape[1])
    raise ValueError(f"cannot multiply a, {name_of(a)}, by b, {name_of(b)}: {reason}")


def multiply_groups(
    a: Matrix,
    b: Matrix,
    routes: Routes,
    out: Tensor,
    backend: str | None,
    arch: str | None,
    tables: Tables | None = None,
) -> None:
    key = ("grouped", backend, arch, *map(plans.describe, (a, b, out, *routes)))
    plan = plans.find(key) or plans.keep(key, _plan(describe(a, b, routes, out, arch), backend))
    plan(a, b, routes, out, {} if tables is None else tables)


def describe(a: Matrix, b: Matrix, routes: Routes, out: Tensor, arch: str | None) -> Product:
    masked, passed = len(a.shape) == 3, [route is not None for route in routes[1:]]
    shared = isinstance(a, QuantizedTensor) and any(f.level.rows not in (1, ALL) for f in a.variant.fields)
    if shared and not masked:
        raise ValueError(f"{name_of(a)} shares scales among blocks of rows, which groups would cut through")
    grouping = Grouping(masked, routes.counts.element_size(), passed[0], passed[1], passed[2])
    return replace(
        products.describe(a, b, None, None, out, arch, False), grouping=grouping, grouped_rows=out.shape[-2]
    )


def _plan(product: Product, backend: str | None) -> Callable[..., None]:
    device = product.a.device
    if rehearsal.is_on():
        return rehearsal.note(product)
    if backend is None:  # even CUDA's groups are laid out by Triton
        backend = "torch" if backends.default(device, without="cuda") == "torch" else default_for(product)
    backends.choose(backend, device)
    backends.report(f"groups of {tuning.key_of(product)}", backend, device)
    if backend == "torch" or 0 in (*product.a.size, *product.b.size):
        return _reference if 0 not in (*product.a.size, *product.b.size) else _empty
    from qgen.runtime.triton import grouped

    if backend == "triton":
        return grouped.prepare(product)
    if reason := cuda.refusal(product):
        raise ValueError(f"backend 'cuda' cannot run this grouped matmul: {reason}")
    tiles = cuda.default_tiles(product)
    run, arrange = cuda.launcher(product, tiles), grouped.arranger(product, tiles.rows)
    copies = product.grouping and product.grouping.gathers and not gathers_itself(product, tiles)

    def gather_then_run(a: Matrix, b: Matrix, routes: Routes, out: Tensor, tables: Tables) -> None:
        rows = a if isinstance(a, Tensor) else a.codes
        blocks, gathered = arrange(routes, tables, rows if copies else None)
        run(a, b, None, None, out, (blocks, *routes[1:]), gathered)

    return gather_then_run


def _empty(a: Matrix, b: Matrix, routes: Routes, out: Tensor, tables: Tables) -> None:
    if out.ndim == 2:
        out.zero_()
    else:
        valid = torch.arange(out.shape[1], device=out.device)[:, None] < routes.counts[:, None, None]
        out.masked_fill_(valid, 0)


@torch.no_grad()
def _reference(a: Matrix, b: Matrix, routes: Routes, out: Tensor, tables: Tables) -> None:
    """Unlike the kernels, this waits for the counts."""
    x, counts = values(a), routes.counts.clamp(0, out.shape[-2]).tolist()

    def weights(group: int) -> Tensor:
        return values(b[group] if isinstance(b, Tensor) else matrix_of(b, group)).T

    if x.ndim == 3:
        for group, count in enumerate(counts):
            out[group, :count] = x[group, :count] @ weights(group)
        return
    x, found = x if routes.sources is None else x[routes.sources], out.new_zeros(out.shape)
    for group, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        if len(rows := x[start:end]):
            found[start:end] = (
                rows @ weights(group) * (1 if routes.factors is None else routes.factors[start:end, None])
            )
    out[slice(None) if routes.targets is None else routes.targets] = found
