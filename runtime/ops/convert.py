"""Quantize, dequantize and requantize."""

import inspect
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from qgen.dsl.ir.program import SEED
from qgen.runtime.core.operand import Matrix, parts_of
from qgen.runtime.core.prepared.tensor import PreparedTensor, unprepared
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble, branch_of
from qgen.runtime.core.tracing import is_tracing, key_of
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels.convert.schedule import Unfusable
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops.given import VALID_ROWS, Given, present
from qgen.runtime.ops.library import new_quantized, op


def quantize(
    x: torch.Tensor,
    scheme: Scheme | str,
    *,
    scale_layout: str = "row_major",
    backend: str | None = None,
    arch: str | None = None,
    out: QuantizedTensor | None = None,
    valid_rows: torch.Tensor | None = None,
    **given: Given,
) -> QuantizedTensor:
    """Quantize a bf16, fp16 or fp32 tensor of any shape and strides.

    Args:
        scheme: a built-in name, with arguments if it takes any, or a scheme from `load_spec`.
        scale_layout: "row_major", "column_major", "tma_aligned", "packed_ue8m0" or "swizzled_128x4".
        backend: "cuda", "triton", "cpu" or "torch"; by default the fastest that the device has.
        arch: use this architecture's branch of the scheme and its casts, such as "sm80" or "gfx942".
        out: the tensor to fill and return, in its own layout. It may have more rows than `x`.
        valid_rows: how many rows of each matrix count. The others read as zero, and are not written:
            a new tensor has zero bytes there.
        given: a number or tensor for a declared input, or for a field in place of computing it. A stochastic
            scheme needs `seed`, an integer or a tensor of one, and a scheme with a codebook needs that.
    """
    if given or valid_rows is not None:
        given = as_passed(given, valid_rows, x)
    if out is None and not is_tracing():  # the usual call has no time for the op's wrapper
        return _quantize_eagerly(x, scheme, scale_layout, backend, arch, given, None)
    if type(out) is PreparedTensor:
        return out.copy_(_quantize(x, scheme, scale_layout, backend, arch, given, out.unpacked()))
    return _quantize(x, scheme, scale_layout, backend, arch, given, out)


def requantize(
    q: QuantizedTensor,
    scheme: Scheme | str,
    *,
    dtype: torch.dtype = torch.float32,
    scale_layout: str = "row_major",
    backend: str | None = None,
    arch: str | None = None,
    out: QuantizedTensor | None = None,
    valid_rows: torch.Tensor | None = None,
    **given: Given,
) -> QuantizedTensor:
    """`quantize(dequantize(q, dtype), scheme, ...)`, without the tensor in between."""
    if isinstance(q, ReorderedTensor) or type(out) is PreparedTensor:
        x = dequantize(q, dtype, backend=backend, arch=arch)
        options: dict[str, Any] = {"scale_layout": scale_layout, "backend": backend, "arch": arch, **given}
        return quantize(x, scheme, out=out, valid_rows=valid_rows, **options)
    return _requantize(q, scheme, scale_layout, backend, arch, as_passed(given, valid_rows, q), dtype, out)


def dequantize(
    q: QuantizedTensor,
    dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
    arch: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The values that `q` stands for. Finite ones saturate to the dtype.

    Args:
        dtype: bf16, fp16 or fp32; by default that of `out`, or else fp32.
        backend: "cuda", "triton", "cpu" or "torch"; by default the fastest that the device has.
        arch: use this architecture's casts. The formats are always those that `q` was made with.
        out: the tensor to fill and return, with any strides.
    """
    if out is not None:
        check_tensor(out, "out")
    if dtype is None:
        dtype = torch.float32 if out is None else out.dtype
    if isinstance(q, ReorderedTensor):
        out = dequantize(q.stored, dtype, backend=backend, arch=arch, out=out)
        return out.index_copy_(-1, q.order, out.clone())
    return _dequantize(q, dtype, backend, arch, out)


def as_passed(
    given: Mapping[str, Given], valid_rows: torch.Tensor | None, source: Matrix
) -> dict[str, Given]:
    """In a graph numbers become tensors, so that another value needs no other graph."""
    found = present(given, valid_rows)
    for name, value in found.items() if is_tracing() else ():
        if name == SEED and isinstance(value, int):
            signed = value - (1 << 64) if value >= 1 << 63 else value
            found[name] = torch.full((), signed, dtype=torch.int64, device=source.device)
        elif isinstance(value, float | int):
            found[name] = torch.full((), value, dtype=torch.float32, device=source.device)
    return found


def new_result(
    source: Matrix,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    *_: object,
) -> QuantizedTensor:
    """What quantizing `source` gives in a graph."""
    like = source._held[0] if isinstance(source, PreparedTensor) else parts_of(source)[0]
    branch = branch_of(key_of(scheme), source.device, arch)
    return new_quantized(like, source.shape, branch, scale_layout, VALID_ROWS in given)


@op("out", new=new_result)
def _quantize(
    x: torch.Tensor,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    out: QuantizedTensor | None,
) -> QuantizedTensor:
    try:
        source = x.shape, x.stride(), (type(x), x.dtype, x.device, x.data_ptr() & 15)
    except (AttributeError, RuntimeError, TypeError):
        check_tensor(x, "x")
        raise
    return _encode(x, [x], source, scheme, x.dtype, scale_layout, backend, arch, out, given)


_quantize_eagerly = inspect.unwrap(_quantize)


@op("out", new=new_result)
def _requantize(
    q: QuantizedTensor,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    dtype: torch.dtype,
    out: QuantizedTensor | None,
) -> QuantizedTensor:
    source = launchers.describe_quantized(q := unprepared(q), "q")
    return _encode(q, list(q._parts), source, scheme, dtype, scale_layout, backend, arch, out, given)


@op("out", new=lambda q, dtype, *_: torch.empty(q.shape, dtype=dtype, device=q.device))
def _dequantize(
    q: QuantizedTensor, dtype: torch.dtype, backend: str | None, arch: str | None, out: torch.Tensor | None
) -> torch.Tensor:
    q = unprepared(q)
    key = ("dequantize", dtype, backend, arch), launchers.describe_quantized(q, "q"), launchers.describe(out)
    call = launchers.find(key) or launchers.make(key, _bind_dequantize, backend, q, dtype, arch, out)
    return call(q, out)  # type: ignore[no-any-return]


def _encode(
    source: Matrix,
    arrays: list[Any],
    description: Hashable,
    scheme: Scheme | str,
    dtype: torch.dtype,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    out: QuantizedTensor | None,
    given: Mapping[str, Given],
) -> QuantizedTensor:
    settings: tuple[Hashable, ...] = scheme, dtype, scale_layout, backend, arch
    if given:
        settings += *given, *map(launchers.describe, given.values())
    key = (
        (settings, description)
        if out is None
        else (settings, description, launchers.describe_quantized(out, "out"))
    )
    if (call := launchers.find(key)) is None:
        try:
            call = launchers.make(
                key, _bind_quantize, backend, source, scheme, dtype, scale_layout, arch, out, given
            )
        except Unfusable:
            assert isinstance(source, QuantizedTensor)
            x = dequantize(source, dtype, backend=backend, arch=arch)
            return _quantize(x, scheme, scale_layout, backend, arch, given, out)
    return call(arrays, out, given)  # type: ignore[no-any-return]


def _bind_quantize(backend: str | None, *arguments: Any) -> tuple[launchers.Resize, bool]:
    checked = calls.quantizing(*arguments)
    variant, scale_layout, converters = checked.problem.variants[-1], checked.scale_layout, checked.converters
    key, names = variant.key, variant.names

    def calling(shape: torch.Size, allocate: calls.Allocate, run: Run) -> launchers.Call:
        def call(
            arrays: list[Any], out: QuantizedTensor | None, given: Mapping[str, Given]
        ) -> QuantizedTensor:
            if out is None:
                out = assemble(key, names, allocate(), shape, scale_layout)
            arrays += out._parts
            if given:
                arrays += map(operator.call, converters, given.values())
            run(arrays)
            return out

        return call

    return checked.bind(backend, calling)


def _bind_dequantize(backend: str | None, *arguments: Any) -> tuple[launchers.Resize, bool]:
    def calling(shape: torch.Size, allocate: calls.Allocate, run: Run) -> launchers.Call:
        def call(q: QuantizedTensor, out: torch.Tensor | None) -> torch.Tensor:
            if out is None:
                [out] = allocate()
            run([*q._parts, out])
            return out

        return call

    return calls.dequantizing(*arguments).bind(backend, calling)
