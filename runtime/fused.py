"""Quantizing what a producer computes, without the tensor in between."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from qgen.dsl.levels import COLUMN, ELEMENT
from qgen.dsl.program import Input
from qgen.runtime import calls, plans, shapes
from qgen.runtime import given as given_values
from qgen.runtime.calls import Call
from qgen.runtime.devices import arch_of
from qgen.runtime.dtypes import check_value_dtype
from qgen.runtime.given import Convert, Given, present
from qgen.runtime.job import Job, Operand, Plain, Produced, Quantized
from qgen.runtime.library import op
from qgen.runtime.ops import new_result
from qgen.runtime.producer import Producer, resolve_producer
from qgen.runtime.scheme import Scheme
from qgen.runtime.storage import check_tensor
from qgen.runtime.tensor import QuantizedTensor, assemble
from qgen.runtime.tracing import constant_when_traced


def fused_quantize(
    x: torch.Tensor,
    producer: Producer | str,
    scheme: Scheme | str,
    *,
    scale_layout: str = "row_major",
    backend: str | None = None,
    arch: str | None = None,
    out: QuantizedTensor | None = None,
    valid_rows: torch.Tensor | None = None,
    **given: Given,
) -> QuantizedTensor:
    """Quantize a producer's values of `x`. The options are those of `quantize`.

    Args:
        producer: a built-in name, or one of a spec's `producers`. A gated one halves the last dimension.
        given: the producer's `residual` and inputs, and then the scheme's.
    """
    given = present(given, valid_rows)
    written: Any = given.pop("residual") if "residual" in given and _form(_key(producer))[1] else None
    return _fused_quantize(x, producer, scheme, scale_layout, backend, arch, given, written, out)


def _key(producer: Producer | str) -> str:
    return producer.key if isinstance(producer, Producer) else producer


@constant_when_traced
def _form(producer: str) -> tuple[bool, bool]:
    found = resolve_producer(producer)
    return found.gated, found.writes_back


def _new_result(x: torch.Tensor, producer: Producer | str, *rest: Any) -> QuantizedTensor:
    return new_result(_split(x, _form(_key(producer))[0])[0], *rest)


@op("residual", "out", new=_new_result)
def _fused_quantize(
    x: torch.Tensor,
    producer: Producer | str,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    residual: torch.Tensor | None,
    out: QuantizedTensor | None,
) -> QuantizedTensor:
    if residual is not None:
        given = {"residual": residual, **given}
    described = map(plans.describe, (x, out, *given.values()))
    key = (producer, scheme, scale_layout, backend, arch, *given, *described)
    plan = plans.find(key)
    if plan is None:
        call = producing(x, resolve_producer(producer), scheme, scale_layout, arch, out, given)
        plan = plans.keep(key, _plan(call, x.shape, scale_layout, backend, given))
    return plan(x, out, given)  # type: ignore[no-any-return]


def produce(x: torch.Tensor, producer: Producer | str, backend: str | None, arch: str | None) -> torch.Tensor:
    """The values of a gated producer that needs no other input, unquantized."""
    parts = _split(x, True)
    out, key = x.new_empty(parts[0].shape), ("produce", producer, backend, arch, plans.describe(x))
    run = plans.find(key) or plans.keep(
        key, plans.prepare(gating(x, resolve_producer(producer), arch), backend)
    )
    run([*parts, out])
    return out


def gating(x: torch.Tensor, producer: Producer, arch: str | None) -> Job:
    if producer.statistics or any(declared.default is None for declared in producer.inputs[2:]):
        raise ValueError(f"without a scheme, {producer} must need no statistic and no input but gate and up")
    parts = _split(x, True)
    source = Produced(producer, dict(zip(producer.names, map(calls.plain, parts), strict=False)), {})
    sink = calls.plain(torch.empty(parts[0].shape, dtype=x.dtype, device="meta"))
    return Job(
        shapes.matrices_of(parts[0].shape), x.dtype, source, sink, {}, x.device, arch or arch_of(x.device)
    )


def producing(
    x: torch.Tensor,
    producer: Producer,
    scheme: Scheme | str,
    scale_layout: str = "row_major",
    arch: str | None = None,
    out: QuantizedTensor | None = None,
    given: Mapping[str, Any] | None = None,
) -> Call:
    """Its converters are for the producer's numbers, and then for the scheme's arguments."""
    check_tensor(x, "x")
    if x.ndim == 0 or (producer.gated and x.shape[-1] % 2):
        wanted = (
            "an even last dimension, the gate and then up" if producer.gated else "at least one dimension"
        )
        raise ValueError(f"x must have {wanted}; its shape is {list(x.shape)}")
    if out is not None:
        plans.describe_quantized(out, "out")
    parts, given = dict(zip(producer.names, _split(x, producer.gated), strict=False)), given or {}
    first = parts[producer.names[0]]
    own = {declared.name: declared for declared in producer.inputs if declared.name not in parts}
    rest = {name: value for name, value in given.items() if name not in own}
    try:
        call = calls.quantizing(first, scheme, x.dtype, scale_layout, arch, out, rest)
    except given_values.UnknownName as error:
        raise TypeError(f"{error}, and {producer} takes {', '.join(own) or 'none'}") from None

    tensors = {name: calls.plain(part) for name, part in parts.items()}
    numbers: dict[str, tuple[Operand | None, Convert]] = {}
    for name, declared in own.items():
        if name not in given:
            if declared.default is None:
                raise TypeError(f"{producer} needs the input {name}")
        elif declared.level in (ELEMENT, COLUMN):
            tensors[name] = _tensor(declared, given[name], first)
        else:
            numbers[name] = given_values.plan(declared, given[name], tuple(first.shape), x.device)
    if "residual" in tensors:
        _check_residual(given["residual"], x, producer)
    source = Produced(producer, tensors, {name: operand for name, (operand, _) in numbers.items()})
    converters = [*(convert for _, convert in numbers.values()), *call.converters]
    return Call(replace(call.job, source=source), call.buffers, converters)


def _split(x: torch.Tensor, gated: bool) -> tuple[torch.Tensor, ...]:
    return tuple(x.split_with_sizes((x.shape[-1] // 2,) * 2, -1)) if gated else (x,)


def _tensor(declared: Input, value: Any, like: torch.Tensor) -> Plain:
    name, shape = declared.name, like.shape[-1:] if declared.level == COLUMN else like.shape
    check_tensor(value, name)
    check_value_dtype(value.dtype, name)
    if value.shape != shape or value.device != like.device:
        found = f"{list(value.shape)} on {value.device}"
        raise ValueError(f"{name} must have shape {list(shape)} on {like.device}, not {found}")
    return calls.plain(value)  # one of a single dimension has no stride from row to row


def _check_residual(residual: torch.Tensor, x: torch.Tensor, producer: Producer) -> None:
    if residual.dtype != x.dtype:
        raise TypeError(f"residual must have the dtype of x, {x.dtype}, not {residual.dtype}")
    if producer.writes_back:
        calls.check_writable(residual, "residual")


def _plan(
    call: Call, shape: torch.Size, scale_layout: str, backend: str | None, given: Mapping[str, Any]
) -> Callable[..., QuantizedTensor]:
    source, sink = call.job.source, call.job.sink
    assert isinstance(source, Produced) and isinstance(sink, Quantized)
    gated, key, names = source.producer.gated, sink.variant.key, sink.variant.names
    shape = torch.Size((*shape[:-1], shape[-1] // 2)) if gated else shape
    tensors = [name for name in source.tensors if name in given]
    passed = [*source.given, *(name for name in given if name not in source.producer.names)]
    converters = list(zip(passed, call.converters, strict=True))
    before, after = converters[: len(source.given)], converters[len(source.given) :]
    run, allocate = plans.prepare(call.job, backend), call.allocator()

    def plan(x: torch.Tensor, out: QuantizedTensor | None, given: Mapping[str, Given]) -> QuantizedTensor:
        if out is None:
            out = assemble(key, names, allocate(), shape, scale_layout)
        run(
            [
                *_split(x, gated),
                *map(given.__getitem__, tensors),
                *[convert(given[name]) for name, convert in before],
                *out._parts,
                *[convert(given[name]) for name, convert in after],
            ]
        )
        return out

    return plan
