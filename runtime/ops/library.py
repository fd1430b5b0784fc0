"""Declaring an op once, for eager calls, torch.compile and torch.export.

A graph sees `torch.ops.qgen.NAME`, which only fills its arguments. It is opaque, so no rounding is optimised
away. An eager call skips the dispatcher, which would double its time.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.runtime.core import storage
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.core.tracing import Function, is_tracing, key_of
from qgen.runtime.ops import arguments

_library = torch.library.Library("qgen", "DEF")


class _Kind(NamedTuple):
    """How an argument crosses the dispatcher. `schema` has a place for its name, and one for its alias."""

    schema: tuple[str, ...]
    flatten: Callable[[Any], Sequence[Any]] = lambda value: (value,)
    unflatten: Callable[..., Any] = lambda value: value


def _flat_scheme(scheme: Scheme | str | None) -> tuple[str | None]:
    return (None if scheme is None else arguments.text_of(key_of(scheme), Scheme),)


def _flat_producer(producer: Producer | str) -> tuple[str]:
    return (arguments.text_of(key_of(producer, Producer), Producer),)


_SCHEME = _Kind(("str? {name}",), _flat_scheme, lambda text: text and arguments.from_text(text, Scheme))
_KINDS: dict[object, _Kind] = {
    Tensor: _Kind(("Tensor{alias} {name}",)),
    Tensor | None: _Kind(("Tensor{alias}? {name}",)),
    bool: _Kind(("bool {name}",)),
    str: _Kind(("str {name}",)),
    str | None: _Kind(("str? {name}",)),
    torch.dtype: _Kind(("ScalarType {name}",)),
    torch.dtype | None: _Kind(("ScalarType? {name}",)),
    Scheme | str: _SCHEME,
    Scheme | str | None: _SCHEME,
    Producer | str: _Kind(("str {name}",), _flat_producer, lambda text: arguments.from_text(text, Producer)),
}
_NESTED = _Kind(
    ("Tensor{alias}[] {name}", "SymInt[] {name}_sizes", "float[] {name}_numbers", "str {name}_form"),
    arguments.flatten,
    arguments.unflatten,
)


def op(*writes: str, new: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Declares a function as the op of its name. Its annotations give the schema, and calls are positional.

    Args:
        writes: the arguments that it fills.
        new: makes `out` in a graph, from the arguments, for an op that itself makes it where it is None.
    """

    def declare(body: Any) -> Any:
        name, parameters = body.__name__.lstrip("_"), inspect.signature(body).parameters
        names = list(parameters)
        kinds = [_KINDS.get(each.annotation, _NESTED) for each in parameters.values()]
        written, result = tuple(map(names.index, writes)), names.index("out") if new else -1
        aliases = {own: f"({letter}!)" for own, letter in zip(writes, "abcdefgh", strict=False)}
        schema = (
            each.format(name=own, alias=aliases.get(own, ""))
            for own, kind in zip(names, kinds, strict=True)
            for each in kind.schema
        )
        bounds = list(itertools.pairwise(itertools.accumulate((len(k.schema) for k in kinds), initial=0)))
        flatteners = tuple(kind.flatten for kind in kinds)

        def dispatched(*flat: Any) -> None:
            values = [
                kind.unflatten(*flat[start:end]) for kind, (start, end) in zip(kinds, bounds, strict=True)
            ]
            for place in written:
                _tell_autograd(values[place], names[place])
            body(*values)

        overload = _define(f"{name}({', '.join(schema)}) -> ()", dispatched, lambda *flat: None)

        def traced(*given: Any) -> Any:
            values = list(given)
            if new and values[result] is None:
                values[result] = new(*values)
            for place in written:
                _refuse_gradients(values[place], names[place])
            overload(*[flat for place, value in enumerate(values) for flat in flatteners[place](value)])
            return values[result] if new else None

        @functools.wraps(body)
        def call(*values: Any) -> Any:
            if is_tracing():
                return traced(*values)
            for place in written:
                if values[place] is not None:
                    _tell_autograd(values[place], names[place])
            return body(*values)

        return call

    return declare


def _define(schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"qgen::{name}", fake, lib=_library)
    return getattr(torch.ops.qgen, name).default


def _tell_autograd(value: object, argument: str) -> None:
    """A gradient that needs the old values, or passes through the new ones, is then an error."""
    if isinstance(value, QuantizedTensor):
        torch._C._increment_version(value._parts)
    elif isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            _Overwritten.apply(value, argument)
        else:
            torch._C._increment_version((value,))


def _no_gradient(argument: str) -> RuntimeError:
    return RuntimeError(
        f"{argument} requires a gradient, but a qgen op that has none overwrites it: "
        "call the op under torch.no_grad(), or on a detached copy"
    )


def _refuse_gradients(value: object, argument: str) -> None:
    """A compiled graph makes its backward pass at once, so there is no later time to fail."""
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise _no_gradient(argument)


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, argument: str) -> Tensor:
        context.argument = argument
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        raise _no_gradient(context.argument)


def _parts(like: Tensor, shape: Sequence[int], branch: str, scale_layout: str, zeroed: bool) -> list[Tensor]:
    buffers = storage.buffers(arguments.branch_from(branch), tuple(shape), scale_layout)
    return (storage.zeros if zeroed else storage.allocate)(buffers, like.device)


_allocate = _define(
    "allocate(Tensor like, SymInt[] shape, str branch, str scale_layout, bool zeroed) -> Tensor[]",
    _parts,
    _parts,
)


def new_quantized(
    like: Tensor, shape: torch.Size, branch: tuple[str, tuple[str, ...]], scale_layout: str, zeroed: bool
) -> QuantizedTensor:
    """In a graph. An op makes it, so that the compiler keeps its layout's strides."""
    parts = _allocate(like, shape, arguments.branch_text(branch[0]), scale_layout, zeroed)
    return assemble(*branch, parts, shape, scale_layout)
