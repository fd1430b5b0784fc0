"""Quantize, dequantize and requantize."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from qgen.runtime import calls, plans
from qgen.runtime.calls import Call, Source
from qgen.runtime.given import VALID_ROWS, Given, present
from qgen.runtime.job import Quantized
from qgen.runtime.library import new_quantized, op
from qgen.runtime.reordered import ReorderedTensor
from qgen.runtime.schedule import Unfusable
from qgen.runtime.scheme import Scheme
from qgen.runtime.storage import check_tensor
from qgen.runtime.tensor import QuantizedTensor, assemble, branch_of
from qgen.runtime.tracing import is_tracing, key_of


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
        backend: "cuda", "triton" or "torch"; by default the fastest that the device has.
        arch: use this architecture's branch of the scheme and its casts, such as "sm80" or "gfx942".
        out: the tensor to fill and return, in its own layout. It may have more rows than `x`.
        valid_rows: how many rows of each matrix count. The others read as zero, and are not written:
            a new tensor has zero bytes there.
        given: a number or tensor for a declared input, or for a field in place of computing it.
    """
    if given or valid_rows is not None:
        given = _passed(given, valid_rows, x)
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
    if isinstance(q, ReorderedTensor):
        options: dict[str, Any] = {
            "scale_layout": scale_layout,
            "out": out,
            "valid_rows": valid_rows,
            **given,
        }
        return quantize(
            dequantize(q, dtype, backend=backend, arch=arch), scheme, backend=backend, arch=arch, **options
        )
    return _requantize(q, scheme, scale_layout, backend, arch, _passed(given, valid_rows, q), dtype, out)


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
        backend: "cuda", "triton" or "torch"; by default the fastest that the device has.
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


def _passed(given: Mapping[str, Given], valid_rows: torch.Tensor | None, source: Source) -> dict[str, Given]:
    """In a graph numbers become tensors, so that another value needs no other graph."""
    found = present(given, valid_rows)
    for name, value in found.items() if is_tracing() else ():
        if isinstance(value, float | int):
            found[name] = torch.full((), value, dtype=torch.float32, device=source.device)
    return found


def new_result(
    source: Source,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    *_: object,
) -> QuantizedTensor:
    """What quantizing `source` gives in a graph."""
    like = source if isinstance(source, torch.Tensor) else source.codes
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
        source = (type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
    except (AttributeError, RuntimeError, TypeError):
        check_tensor(x, "x")
        raise
    return _encode(x, [x], source, scheme, x.dtype, scale_layout, backend, arch, out, given)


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
    source = (plans.describe_quantized(q, "q"), dtype)
    return _encode(q, list(q._parts), source, scheme, dtype, scale_layout, backend, arch, out, given)


@op("out", new=lambda q, dtype, *_: q.codes.new_empty(q.shape, dtype=dtype))
def _dequantize(
    q: QuantizedTensor, dtype: torch.dtype, backend: str | None, arch: str | None, out: torch.Tensor | None
) -> torch.Tensor:
    key = (plans.describe_quantized(q, "q"), dtype, backend, arch, out is not None and plans.describe(out))
    plan = plans.find(key) or plans.keep(
        key, _dequantize_plan(calls.dequantizing(q, dtype, arch, out), backend)
    )
    return plan(q, out)  # type: ignore[no-any-return]


def _encode(
    source: Source,
    operands: list[Any],
    description: Hashable,
    scheme: Scheme | str,
    dtype: torch.dtype,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    out: QuantizedTensor | None,
    given: Mapping[str, Given],
) -> QuantizedTensor:
    key: tuple[Hashable, ...] = (description, scheme, scale_layout, backend, arch)
    if out is not None:
        key += (plans.describe_quantized(out, "out"),)
    if given:
        key += (*given, *map(plans.describe, given.values()))
    plan = plans.find(key)
    if plan is None:
        call = calls.quantizing(source, scheme, dtype, scale_layout, arch, out, given)
        try:
            plan = plans.keep(key, _quantize_plan(call, source.shape, scale_layout, backend))
        except Unfusable:
            assert isinstance(source, QuantizedTensor)
            x = dequantize(source, dtype, backend=backend, arch=arch)
            return quantize(
                x,
                scheme,
                scale_layout=scale_layout,
                backend=backend,
                arch=arch,
                out=out,
                **given,  # type: ignore[arg-type]
            )
    return plan(operands, out, given)  # type: ignore[no-any-return]


def _quantize_plan(
    call: Call, shape: torch.Size, scale_layout: str, backend: str | None
) -> Callable[..., QuantizedTensor]:
    assert isinstance(call.job.sink, Quantized)
    key, names, converters = call.job.sink.variant.key, call.job.sink.variant.names, call.converters
    run, allocate = plans.prepare(call.job, backend), call.allocator()

    def plan(operands: list[Any], out: QuantizedTensor | None, given: Mapping[str, Given]) -> QuantizedTensor:
        if out is None:
            out = assemble(key, names, allocate(), shape, scale_layout)
        operands += out._parts
        if given:
            operands += map(operator.call, converters, given.values())
        run(operands)
        return out

    return plan


def _dequantize_plan(call: Call, backend: str | None) -> Callable[..., torch.Tensor]:
    run, allocate = plans.prepare(call.job, backend), call.allocator()

    def plan(q: QuantizedTensor, out: torch.Tensor | None) -> torch.Tensor:
        if out is None:
            [out] = allocate()
        run([*q._parts, out])
        return out

    return plan
