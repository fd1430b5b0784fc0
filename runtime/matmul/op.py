"""The matmul op, and the choice of what runs it."""

from collections.abc import Callable

import torch
from torch import Tensor

from qgen.runtime import backends, calls, plans, rehearsal
from qgen.runtime.cuda import matmul as cuda
from qgen.runtime.library import op
from qgen.runtime.matmul import product as products
from qgen.runtime.matmul import reference, tuning
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.ops import dequantize
from qgen.runtime.reordered import ReorderedTensor

Multiply = Callable[[Matrix, Matrix, Tensor | None, Tensor | None, Tensor], None]
"""Takes a, b, the bias, the sums of codes, and the tensor to fill."""


def matmul(
    a: Matrix,
    b: Matrix,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    batch_invariant: bool = False,
    code_sums: Tensor | None = None,
    backend: str | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias`, rounded once. Either operand is a plain tensor, or a quantized one of any scheme.

    Args:
        a: [..., M, K].
        b: [N, K], or with the leading dimensions of `a`.
        out_dtype: by default that of `out`, or of a plain `a`, or else bf16.
        batch_invariant: keep each row's bits independent of the other rows and their number.
        code_sums: `b.codes.sum(1)`, which spares an INT8 product with zero points from finding them.
        backend: "cuda", "triton" or "torch"; by default the fastest that the device has.
        arch: multiply as this architecture would, without the formats that it lacks.
    """
    out = products.result(a, products.result_shape(a, b), out_dtype, out)
    if isinstance(b, ReorderedTensor):
        values = a if isinstance(a, Tensor) else dequantize(a, backend=backend, arch=arch)
        a, b = values.index_select(-1, b.order), b.stored
    _matmul(a, b, bias, code_sums, bool(batch_invariant), backend, arch, out)
    return out


@op("out")
def _matmul(
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    code_sums: Tensor | None,
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
    out: Tensor,
) -> None:
    a, b = _steppable(a), _steppable(b)
    key = ("matmul", backend, arch, batch_invariant, *map(plans.describe, (a, b, bias, code_sums, out)))
    plan = plans.find(key)
    if plan is None:
        plan = plans.keep(
            key, _plan(products.describe(a, b, bias, code_sums, out, arch, batch_invariant), backend)
        )
    plan(a, b, bias, code_sums, out)


def _steppable(x: Matrix) -> Matrix:
    return x.contiguous() if isinstance(x, Tensor) and x.ndim > 3 and calls.plain(x).scattered else x


def default_for(product: Product) -> str:
    """The backend that runs a product when none is named."""
    device = product.a.device
    if device.type == "cuda" and not backends.load("cuda").obstacle(device):
        if not (reason := cuda.refusal(product)):
            return "cuda" if _prefers_cuda(product) else backends.default(device, without="cuda")
        if cuda.suits(product):
            backends.warn_once(f"qgen uses its slower Triton matmul, as for the CUDA one {reason}")
    return backends.default(device, without="cuda")


def _prefers_cuda(product: Product) -> bool:
    if backends.load("triton").obstacle(product.a.device):
        return True
    tuned = {} if product.grouping else tuning.tuned(product)
    return not tuned or tuning.nearest(tuned, product.rows).backend == "cuda"


def _needs_both(product: Product) -> bool:
    """Whether another number of rows may take the other backend."""
    device = product.a.device
    if device.type != "cuda" or any(backends.load(name).obstacle(device) for name in ("cuda", "triton")):
        return False
    return not cuda.refusal(product) and bool(tuning.tuned(product, "triton"))


def _plan(product: Product, backend: str | None) -> Multiply:
    if rehearsal.is_on():
        return rehearsal.note(product)
    if 0 in (*product.a.size, product.n):
        backends.choose(backend, product.a.device)
        return reference.multiply
    for name in ("cuda", "triton") if backend is None and _needs_both(product) else ():
        _prepared(product, name)
    backend = default_for(product) if backend is None else backend
    backends.report(f"{tuning.key_of(product)}, M={product.rows}", backend, product.a.device)
    return _prepared(product, backend)


def _prepared(product: Product, backend: str) -> Multiply:
    backends.choose(backend, product.a.device)
    if backend == "torch":
        return reference.multiply
    if backend == "triton":
        from qgen.runtime.triton import matmul as triton

        return triton.prepare(product)
    if reason := cuda.refusal(product):
        raise ValueError(f"backend 'cuda' cannot run this matmul: {reason}")
    return cuda.prepare(product)
