"""Quantized tensors as pytrees, whose leaves are their parts."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from qgen.runtime.core import storage
from qgen.runtime.core.prepared.tensor import PreparedTensor, check_held, holding
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import VARIANTS
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.core.tracing import is_tracing
from qgen.runtime.ops import arguments

Context = tuple[str, tuple[str, ...], tuple[int, ...], str]
"""The branch, its parts' names, the width and the layout. The other dimensions are those of the codes."""


def _flatten(q: QuantizedTensor) -> tuple[list[Any], Context]:
    return list(q._parts), (q._key, q._names, tuple(q.shape[-1:]), q.scale_layout)


def _unflatten(leaves: Iterable[Any], context: Context) -> QuantizedTensor:
    """Kernels trust a tensor's parts, so they are checked. Leaves that are no tensors reach no kernel."""
    (key, names, width, scale_layout), parts = context, list(leaves)
    if not all([isinstance(part, torch.Tensor) for part in parts]):  # noqa: C419 - for torch.compile
        return assemble(key, names, parts, torch.Size(width), scale_layout)
    shape = torch.Size((*parts[0].shape[:-1], *width))
    if not is_tracing() and all(type(part) is torch.Tensor for part in parts):
        storage.adopt(VARIANTS[key], tuple(shape), scale_layout, dict(zip(names, parts, strict=True)))
    return assemble(key, names, parts, shape, scale_layout)


def _dumpable(context: Context) -> list[Any]:
    return [arguments.branch_text(context[0]), *context[2:]]


def _loaded(dumped: list[Any]) -> Context:
    variant = arguments.branch_from(dumped[0])
    return variant.key, variant.names, tuple(dumped[1]), dumped[2]


def _reordered(leaves: Iterable[Any], context: None) -> ReorderedTensor:
    stored, order = leaves
    if isinstance(order, torch.Tensor):
        return ReorderedTensor(stored, order)
    return object.__new__(ReorderedTensor)._hold(stored, order)


def _flatten_prepared(w: PreparedTensor) -> tuple[list[Any], Context]:
    return list(w._held), (w._key, w._names, tuple(w.shape), w.scale_layout)


def _prepared(leaves: Iterable[Any], context: Context) -> PreparedTensor:
    (key, names, shape, scale_layout), held = context, list(leaves)
    if not is_tracing() and all(type(each) is torch.Tensor for each in held):
        check_held(VARIANTS[key], shape, held)
    return holding(held, key, names, torch.Size(shape), scale_layout)


def _register(
    kind: type, flatten: Any, unflatten: Any, key_at: Callable[[Any, int], Any], **dumping: Any
) -> None:
    def with_keys(q: QuantizedTensor) -> tuple[list[Any], Any]:
        leaves, context = flatten(q)
        return [(key_at(q, place), leaf) for place, leaf in enumerate(leaves)], context

    name = f"qgen.{kind.__name__}"
    pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys, **dumping
    )


def register() -> None:
    dumping = {"to_dumpable_context": _dumpable, "from_dumpable_context": _loaded}
    _register(QuantizedTensor, _flatten, _unflatten, lambda q, i: pytree.GetAttrKey(q._names[i]), **dumping)
    _register(PreparedTensor, _flatten_prepared, _prepared, lambda _, i: pytree.SequenceKey(i), **dumping)
    _register(
        ReorderedTensor,
        lambda q: ([q.stored, q.order], None),
        _reordered,
        lambda _, i: pytree.GetAttrKey(("stored", "order")[i]),
    )
