"""An op's arguments in the types that a graph can hold.

Schemes and producers travel as their specs, so that an exported program needs nothing else, and a compiler's
cache never serves a graph of an edited spec.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.runtime.core import storage
from qgen.runtime.core.built import Built
from qgen.runtime.core.prepared.tensor import PreparedTensor, check_held, holding
from qgen.runtime.core.scheme import VARIANTS, Scheme, Variant
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.core.tracing import constant_when_traced


class Flat(NamedTuple):
    """Tensors, quantized tensors and numbers, or a list or a mapping of them. `form` says which."""

    tensors: list[Tensor]
    sizes: list[int]
    numbers: list[float]
    form: str


def flatten(value: Any) -> Flat:
    tensors: list[Tensor] = []
    sizes: list[int] = []
    numbers: list[float] = []

    def form_of(item: Any) -> tuple[Any, ...]:
        if isinstance(item, dict):
            return "mapping", *[(name, form_of(each)) for name, each in item.items()]
        if isinstance(item, list | tuple):
            return "list", *[form_of(each) for each in item]
        if isinstance(item, PreparedTensor):
            tensors.extend(item._held), sizes.extend(item.shape)  # type: ignore[func-returns-value]
            return "prepared", branch_text(item._key), item.scale_layout, len(item.shape), len(item._held)
        if isinstance(item, QuantizedTensor):
            tensors.extend(item._parts), sizes.extend(item.shape)  # type: ignore[func-returns-value]
            return "quantized", branch_text(item._key), item.scale_layout, len(item.shape)
        if isinstance(item, Tensor):
            tensors.append(item)
            return ("tensor",)
        if isinstance(item, int | torch.SymInt):  # a seed needs all of its bits
            sizes.append(item - (1 << 64) if item >= 1 << 63 else item)  # type: ignore[arg-type]
            return ("integer",)
        numbers.extend(() if item is None else (float(item),))
        return ("none" if item is None else "number",)

    form = _dumped(form_of(value))
    return Flat(tensors, sizes, numbers, form)


def unflatten(tensors: Sequence[Tensor], sizes: Sequence[int], numbers: Sequence[float], form: str) -> Any:
    return _rebuilt(_loaded(form), iter(tensors), iter(sizes), iter(numbers))


def _rebuilt(
    form: list[Any], tensors: Iterator[Tensor], sizes: Iterator[int], numbers: Iterator[float]
) -> Any:
    match form:
        case ["tensor"]:
            return next(tensors)
        case ["integer"]:
            return next(sizes)
        case ["number"]:
            return next(numbers)
        case ["quantized", branch, layout, rank]:
            variant, shape = branch_from(branch), tuple(next(sizes) for _ in range(rank))
            wanted = zip(variant.names, storage.buffers(variant, shape, layout), strict=True)
            parts = {name: next(tensors).view(buffer.dtype) for name, buffer in wanted}
            checked = storage.adopt(variant, shape, layout, parts)
            return assemble(variant.key, variant.names, checked, torch.Size(shape), layout)
        case ["prepared", branch, layout, rank, count]:
            variant, shape = branch_from(branch), tuple(next(sizes) for _ in range(rank))
            check_held(variant, shape, held := [next(tensors) for _ in range(count)])
            return holding(held, variant.key, variant.names, torch.Size(shape), layout)
        case ["list", *items]:
            return [_rebuilt(each, tensors, sizes, numbers) for each in items]
        case ["mapping", *items]:
            return {name: _rebuilt(each, tensors, sizes, numbers) for name, each in items}
    return None


@constant_when_traced
def _dumped(form: object) -> str:
    return json.dumps(form)


_loaded = functools.lru_cache(maxsize=4096)(json.loads)


@constant_when_traced
def branch_text(key: str) -> str:
    variant = VARIANTS[key]
    return f"{variant.arch or ''}:{text_of(variant.scheme.key, Scheme)}"


@functools.cache
def branch_from(text: str) -> Variant:
    arch, _, scheme = text.partition(":")
    return from_text(scheme, Scheme).on(arch)


@constant_when_traced
def text_of(key: str, kind: type[Built]) -> str:
    built = kind._registry.resolve(key)
    return f"{built.name}:{built.text}"


@functools.cache
def from_text(text: str, kind: type[Built]) -> Any:
    return kind._registry.restore(*text.split(":", 1))
