"""Quantizing what a producer computes, without the tensor in between."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from qgen.dsl.ir.levels import COLUMN, ELEMENT
from qgen.dsl.ir.program import Input
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Array, Plain, Sizes, plain
from qgen.runtime.core.producer import Producer, resolve_producer
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.core.tracing import constant_when_traced, key_of
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels.convert.problem import ConvertProblem, Produced
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops import given as given_values
from qgen.runtime.ops.calls import Call
from qgen.runtime.ops.convert import new_result
from qgen.runtime.ops.given import Convert, Given, present
from qgen.runtime.ops.library import op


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
    writes_back = "residual" in given and _form(key_of(producer, Producer))[1]
    written: Any = given.pop("residual") if writes_back else None
    return _fused_quantize(x, producer, scheme, scale_layout, backend, arch, given, written, out)


@constant_when_traced
def _form(producer: str) -> tuple[bool, bool]:
    found = resolve_producer(producer)
    return found.gated, found.writes_back


def _new_result(x: torch.Tensor, producer: Producer | str, *rest: Any) -> QuantizedTensor:
    return new_result(_split(x, _form(key_of(producer, Producer))[0])[0], *rest)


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
    settings: tuple[Any, ...] = producer, scheme, scale_layout, backend, arch, *given
    settings += tuple([launchers.describe(v) for name, v in given.items() if name != "residual"])
    key = settings, launchers.describe(x), launchers.describe(out), launchers.describe(given.get("residual"))
    if (call := launchers.find(key)) is None:
        call = launchers.make(
            key, _bind, backend, given, x, resolve_producer(producer), scheme, scale_layout, arch, out
        )
    return call(x, out, given)  # type: ignore[no-any-return]


def produce(x: torch.Tensor, producer: Producer | str, backend: str | None, arch: str | None) -> torch.Tensor:
    """The values of a gated producer that needs no other input, unquantized."""
    parts = _split(x, True)
    out, key = x.new_empty(parts[0].shape), (("produce", producer, backend, arch), launchers.describe(x))

    def bind() -> tuple[launchers.Resize, bool]:
        gate, batch = resolve_producer(producer), Batch(out.shape)
        if gate.statistics or any(declared.default is None for declared in gate.inputs[2:]):
            raise ValueError(f"without a scheme, {gate} must need no statistic and no input but gate and up")
        input = Produced(gate, dict(zip(gate.names, map(plain, parts), strict=False)), {})
        chosen = arch or arch_of(x.device)
        problem = ConvertProblem(batch.own, x.dtype, input, plain(out), {}, device=x.device, arch=chosen)
        launcher, resizable = calls.bind(problem, backend), calls.is_resizable(batch, *input.tensors.values())
        return lambda tokens, _: launcher(Sizes(batch.size(tokens))), resizable

    (launchers.find(key) or launchers.make(key, bind))([*parts, out])
    return out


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
        launchers.describe_quantized(out, "out")
    parts, given = dict(zip(producer.names, _split(x, producer.gated), strict=False)), given or {}
    first = parts[producer.names[0]]
    own = {declared.name: declared for declared in producer.inputs if declared.name not in parts}
    rest = {name: value for name, value in given.items() if name not in own}
    try:
        call = calls.quantizing(first, scheme, x.dtype, scale_layout, arch, out, rest)
    except given_values.UnknownName as error:
        raise TypeError(f"{error}, and {producer} takes {', '.join(own) or 'none'}") from None

    tensors = {name: plain(part) for name, part in parts.items()}
    numbers: dict[str, tuple[Array | None, Convert]] = {}
    for name, declared in own.items():
        if name not in given:
            if declared.default is None:
                raise TypeError(f"{producer} needs the input {name}")
        elif declared.level in (ELEMENT, COLUMN):
            tensors[name] = _tensor(declared, given[name], first)
        else:
            numbers[name] = given_values.passing(declared, given[name], tuple(first.shape), x.device)
    if "residual" in tensors:
        _check_residual(given["residual"], x, producer)
    input = Produced(producer, tensors, {name: array for name, (array, _) in numbers.items()})
    batch, passed = Batch(first.shape), [name for name in own if name in given and name != "residual"]
    suited = (given_values.suits_any_batch(own[name], given[name], batch) for name in passed)
    resizable = call.resizable and calls.is_resizable(batch, *tensors.values()) and all(suited)
    converters = [*(convert for _, convert in numbers.values()), *call.converters]
    return replace(
        call, problem=replace(call.problem, input=input), converters=converters, resizable=resizable
    )


def _split(x: torch.Tensor, gated: bool) -> tuple[torch.Tensor, ...]:
    return tuple(x.split_with_sizes((x.shape[-1] // 2,) * 2, -1)) if gated else (x,)


def _tensor(declared: Input, value: Any, like: torch.Tensor) -> Plain:
    name, shape = declared.name, like.shape[-1:] if declared.level == COLUMN else like.shape
    check_tensor(value, name)
    check_value_dtype(value.dtype, name)
    calls.check_shape(value, name, shape, like.device)
    return plain(value)  # one of a single dimension has no stride from row to row


def _check_residual(residual: torch.Tensor, x: torch.Tensor, producer: Producer) -> None:
    if residual.dtype != x.dtype:
        raise TypeError(f"residual must have the dtype of x, {x.dtype}, not {residual.dtype}")
    if producer.writes_back:
        calls.check_writable(residual, "residual")


def _bind(backend: str | None, given: Mapping[str, Any], *arguments: Any) -> tuple[launchers.Resize, bool]:
    checked = producing(*arguments, given)  # type: ignore[arg-type, call-arg, misc]
    input, variant = checked.problem.input, checked.problem.variants[-1]
    assert isinstance(input, Produced)
    gated, tensors = input.producer.gated, [name for name in input.tensors if name in given]
    passed = [*input.given, *(name for name in given if name not in input.producer.names)]
    converters = list(zip(passed, checked.converters, strict=True))
    before, after = converters[: len(input.given)], converters[len(input.given) :]

    def calling(shape: torch.Size, allocate: calls.Allocate, run: Run) -> launchers.Call:
        def call(x: torch.Tensor, out: QuantizedTensor | None, given: Mapping[str, Given]) -> QuantizedTensor:
            if out is None:
                out = assemble(variant.key, variant.names, allocate(), shape, checked.scale_layout)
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

        return call

    return checked.bind(backend, calling)
