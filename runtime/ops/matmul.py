"""The matmul op."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qgen.runtime.core import storage
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.operand import Matrix, plain
from qgen.runtime.core.prepared.tensor import unprepared
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.shapes import contiguous_strides
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.core.tracing import is_tracing
from qgen.runtime.ops import launchers, products, rotation
from qgen.runtime.ops.convert import dequantize
from qgen.runtime.ops.launchers import describe
from qgen.runtime.ops.library import op

_AS_IT_LIES = Tensor, QuantizedTensor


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
        backend: "cuda", "triton", "cpu" or "torch"; by default the fastest that the device has.
        arch: multiply as this architecture would, without the formats that it lacks.
    """
    settings = out_dtype, bool(batch_invariant), backend, arch
    if out is None and not is_tracing() and type(a) in _AS_IT_LIES and type(b) is not ReorderedTensor:
        try:
            key = ("new product", settings, describe(b), describe(bias), describe(code_sums)), describe(a)
        except RuntimeError:  # no kernel can read it, and the checks will say so
            return _checked(*settings, a, b, bias, code_sums)
        call = launchers.find(key) or launchers.make(key, _bind_new, a, b, bias, code_sums, *settings)
        return call(a, b, bias, code_sums)  # type: ignore[no-any-return]
    return _checked(*settings, a, b, bias, code_sums, out)


def _bind_new(
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    code_sums: Tensor | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
) -> tuple[launchers.Resize, bool]:
    """The usual eager call, which then only allocates and launches."""
    checked = functools.partial(_checked, out_dtype, batch_invariant, backend, arch)
    shape = products.result_shape(a, b)
    if any(map(rotation.rotation_of, (a, b))) or max(len(a.shape), len(b.shape)) > 3:
        return lambda *_: checked, True
    if math.prod(shape) >= launchers.LONGEST:
        return lambda *_: checked, False
    like = products.result(a, shape, out_dtype, None)
    resize, resizable = _bind(backend, a, b, bias, code_sums, like, arch, batch_invariant)
    batch, dtype, allocate = Batch(shape), like.dtype, storage.allocator(a.device)

    def sized(tokens: int | None, pitches: Sequence[int]) -> launchers.Call:
        own = shape if tokens is None else batch.shape(tokens)
        if math.prod(own) >= launchers.LONGEST:
            return checked
        run, buffers = resize(tokens, pitches), [Buffer(own, contiguous_strides(own), dtype)]

        def call(a: Matrix, b: Matrix, bias: Tensor | None, code_sums: Tensor | None) -> Tensor:
            [out] = allocate(buffers)
            run(a, b, out, bias, code_sums, None)
            return out

        return call

    return sized, resizable


def _checked(
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    code_sums: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    out = products.result(a, products.result_shape(a, b), out_dtype, out)
    if isinstance(b, ReorderedTensor):
        values = a if isinstance(a, Tensor) else dequantize(a, backend=backend, arch=arch)
        a, b = values.index_select(-1, b.order), b.stored
    a, b = rotation.alike(a, b, batch_invariant, backend, arch)
    _matmul(a, b, bias, code_sums, batch_invariant, backend, arch, out)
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
    a, b = _steppable(unprepared(a)), _steppable(b)
    settings = "matmul", backend, arch, batch_invariant, describe(b), describe(bias), describe(code_sums)
    if (run := launchers.find(key := (settings, describe(a), describe(out)))) is None:
        run = launchers.make(key, _bind, backend, a, b, bias, code_sums, out, arch, batch_invariant)
    run(a, b, out, bias, code_sums, None)


def _bind(
    backend: str | None,
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    code_sums: Tensor | None,
    out: Tensor,
    arch: str | None,
    batch_invariant: bool,
) -> tuple[launchers.Resize, bool]:
    def again(a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, sums: Tensor | None, _: None) -> None:
        _matmul(a, b, bias, sums, batch_invariant, backend, arch, out)

    return products.bind(
        products.describe(a, b, bias, code_sums, out, arch, batch_invariant), a, b, backend, again
    )


def _steppable(x: Matrix) -> Matrix:
    return x.contiguous() if isinstance(x, Tensor) and x.ndim > 3 and plain(x).scattered else x
